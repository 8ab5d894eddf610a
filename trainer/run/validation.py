"""Samples and scores every validation row."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvlm.console import progress
from rlvlm.data.order import row_order
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run.folder import read_lines, write_lines
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.sources.scoring import completion_lines, means
from rlvlm.trainer.team import Team

SMALLEST_BATCH = 16


def validate(settings: Settings, inputs: Inputs, team: Team, path: Path) -> dict[str, float]:
    """Writes every completion to `path`, and gives the `val/` metrics."""
    write_lines(path, _sample(settings, inputs, team))
    metrics = {f"val/{name}": value for name, value in means(read_lines(path)).items()}
    sources = by_source(path)
    if len(sources) > 1:
        metrics |= {f"val/source/{name}": means(lines)["reward"] for name, lines in sources.items()}
    return metrics


def by_source(path: Path) -> dict[str, list[dict[str, Any]]]:
    sources = defaultdict(list)
    for line in read_lines(path):
        sources[str(line["data_source"] or "unnamed")].append(line)
    return dict(sorted(sources.items()))


def _sample(settings: Settings, inputs: Inputs, team: Team) -> Iterator[dict[str, Any]]:
    data = inputs.data["data.val"]
    size = max(settings.trainer.prompts_per_step, SMALLEST_BATCH)
    prompts = PromptStream(data, row_order(len(data.rows), 1, None), team.preparers, size)
    with progress("Validating", len(data.rows) - len(data.bad)) as advance:
        # The same seeds each time, so that figures differ only by the model.
        while (batch := prompts.take(settings.trainer.seed, "validation")) is not None:
            batch = team.generate(batch, settings.rollout.val_sampling)
            # The last batch may be a single completion, whose failure shouldn't end a run.
            yield from completion_lines(inputs.rewards.score(batch, forgiving=True))
            advance(len(batch))
