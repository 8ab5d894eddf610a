"""Samples and scores every validation row."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from rlvlm.console import progress
from rlvlm.episode import Group
from rlvlm.rewards.extras import StepInfo
from rlvlm.trainer.logs.completions import completion_lines, env_metrics, means, with_logged
from rlvlm.trainer.logs.samples import VALIDATION_GROUPS
from rlvlm.trainer.playing.player import Player, PlayOptions
from rlvlm.trainer.sources.prompts import PromptStream, row_order
from rlvlm.trainer.storage.folder import read_lines, write_lines
from rlvlm.workers.runtime.event_loop import wait

SMALLEST_BATCH = 16


def validate(player: Player, path: Path, step_info: StepInfo) -> dict[str, float]:
    """Writes every completion to `path`, and gives the `val/` metrics."""
    settings, data = player.settings, player.inputs.data["data.val"]
    size = max(settings.trainer.prompts_per_step, SMALLEST_BATCH)
    prompts = PromptStream(data, row_order(len(data.rows), 1, None), player.roles.data, size)
    numbers = itertools.count()
    write_lines(path, [])
    with progress("Validating", len(data.rows) - len(data.bad)) as advance:

        def write(groups: list[Group]) -> None:
            lines = (
                completion_lines([group], next(numbers) < VALIDATION_GROUPS) for group in groups
            )
            write_lines(path, itertools.chain.from_iterable(lines), "a")
            advance(len(groups))

        wait(
            player.play_stream(
                prompts, PlayOptions(settings.rollout.val_sampling, step_info), write
            )
        )
    sources = by_source(path)
    every = [line for lines in sources.values() for line in lines]
    found = with_logged(means(every) | env_metrics(every), every)
    if player.roles.env:
        found |= player.roles.env.take_metrics()
    metrics = {f"val/{name}": value for name, value in found.items()}
    if len(sources) > 1:
        metrics |= {f"val/source/{name}": means(lines)["reward"] for name, lines in sources.items()}
    return metrics


def by_source(path: Path) -> dict[str, list[dict[str, Any]]]:
    sources = defaultdict(list)
    for line in read_lines(path):
        sources[str(line["data_source"] or "unnamed")].append(line)
    return dict(sorted(sources.items()))
