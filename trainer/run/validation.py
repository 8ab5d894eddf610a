"""Samples and scores every validation row."""

import itertools
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from rlvlm.console import progress
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.logs.completions import completion_lines, env_metrics, means, with_logged
from rlvlm.trainer.logs.samples import VALIDATION_GROUPS
from rlvlm.trainer.sources.prompts import PromptStream, row_order
from rlvlm.trainer.sources.streaming import scored_in_order
from rlvlm.trainer.storage.folder import read_lines, write_lines
from rlvlm.workers.roles import Roles

SMALLEST_BATCH = 16


def validate(settings: Settings, inputs: Inputs, roles: Roles, path: Path) -> dict[str, float]:
    """Writes every completion to `path`, and gives the `val/` metrics."""
    with closing(_sample(settings, inputs, roles)) as sampled:  # A stop aborts the requests.
        write_lines(path, sampled)
    sources = by_source(path)
    every = [line for lines in sources.values() for line in lines]
    found = with_logged(means(every) | env_metrics(every), every)
    metrics = {f"val/{name}": value for name, value in found.items()}
    if len(sources) > 1:
        metrics |= {f"val/source/{name}": means(lines)["reward"] for name, lines in sources.items()}
    return metrics


def by_source(path: Path) -> dict[str, list[dict[str, Any]]]:
    sources = defaultdict(list)
    for line in read_lines(path):
        sources[str(line["data_source"] or "unnamed")].append(line)
    return dict(sorted(sources.items()))


def _sample(
    settings: Settings, inputs: Inputs, roles: Roles
) -> Generator[dict[str, Any], None, None]:
    data = inputs.data["data.val"]
    size = max(settings.trainer.prompts_per_step, SMALLEST_BATCH)
    order = row_order(len(data.rows), 1, None)
    prompts = PromptStream(data, order, roles, size, settings.trainer.seed)
    # The same seeds each time, so that figures differ only by the model.
    batches = iter(lambda: prompts.take("validation"), [])
    sampler = roles.player or roles.rollout
    scored = scored_in_order(batches, settings.rollout.val_sampling, sampler, inputs.scorer)
    numbers = itertools.count()
    with progress("Validating", len(data.rows) - len(data.bad)) as advance, closing(scored):
        for groups in scored:
            for group in groups:
                yield from completion_lines([group], next(numbers) < VALIDATION_GROUPS)
            advance(len(groups))
