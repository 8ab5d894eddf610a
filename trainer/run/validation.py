"""Samples and scores every validation row, and in supervised training measures their loss."""

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

from rlvlm.batch import collate
from rlvlm.episode import Group
from rlvlm.errors import BadRow
from rlvlm.progress import counting, doing
from rlvlm.rewards.extras import StepInfo
from rlvlm.trainer.logs.completions import completion_lines, env_metrics, means, with_logged
from rlvlm.trainer.logs.samples import VALIDATION_GROUPS
from rlvlm.trainer.playing.player import Player, PlayOptions
from rlvlm.trainer.sources.prompts import PromptStream, row_order
from rlvlm.trainer.storage.folder import read_lines, write_lines
from rlvlm.workers.runtime.event_loop import together, wait

SMALLEST_BATCH = 16


def validate(player: Player, path: Path, step_info: StepInfo) -> dict[str, float]:
    """Writes every completion to `path`, and gives the `val/` metrics."""
    settings, data = player.settings, player.inputs.data["data.val"]
    size = max(settings.trainer.prompts_per_step, SMALLEST_BATCH)
    prompts = PromptStream(data, row_order(len(data.rows), 1, None), player.roles.data, size)
    numbers = itertools.count()
    write_lines(path, [])
    options = PlayOptions(settings.rollout.val_sampling, step_info)
    episodes = (len(data.rows) - len(data.bad)) * options.sampling.n
    with doing(options.counts.activity("validation", episodes)):

        def write(groups: list[Group]) -> None:
            lines = (
                completion_lines([group], next(numbers) < VALIDATION_GROUPS) for group in groups
            )
            write_lines(path, itertools.chain.from_iterable(lines), "a")

        wait(player.play_stream(prompts, options, write))
    sources = by_source(path)
    every = [line for lines in sources.values() for line in lines]
    found = with_logged(means(every) | env_metrics(every), every)
    if player.roles.env:
        found |= player.roles.env.take_metrics()
    metrics = {f"val/{name}": value for name, value in found.items()}
    if len(sources) > 1:
        metrics |= {f"val/source/{name}": means(lines)["reward"] for name, lines in sources.items()}
    return metrics


def validation_loss(player: Player) -> tuple[dict[str, float], dict[int, str]]:
    """`val/loss`, over the tokens of all rows, and why each row that it leaves out is left out.

    A row that is there to be sampled and scored need not have an answer that could be learnt.
    """
    data, roles = player.inputs.data["data.val"], player.roles
    size = max(player.settings.trainer.prompts_per_step, SMALLEST_BATCH)
    total, tokens, left_out = 0.0, 0, dict[int, str]()

    async def demonstration(index: int) -> Group | BadRow:
        try:
            row = data.rows.read_as(index, data.rows.record(index), supervised=True)
        except BadRow as error:
            return error
        return await roles.data.wait_for_row(roles.data.submit_row(row))

    indices = [index for index in range(len(data.rows)) if index not in data.bad]
    with counting("validation loss", len(indices), "rows") as advance:
        for start in range(0, len(indices), size):
            chosen, groups = indices[start : start + size], []
            for index, found in zip(
                chosen, wait(together(map(demonstration, chosen))), strict=True
            ):
                if isinstance(found, Group):
                    groups.append(found)
                elif data.supervised:
                    data.reject(index, found)
                else:
                    left_out[index] = str(found)
            if groups:
                batch = collate(groups)
                log_probs = wait(roles.actor.log_probs(batch))[batch["sampled"].values()]
                total, tokens = total - float(log_probs.double().sum()), tokens + len(log_probs)
            advance(len(chosen))
    return {"val/loss": total / tokens} if tokens else {}, left_out


def by_source(path: Path) -> dict[str, list[dict[str, Any]]]:
    sources = defaultdict(list)
    for line in read_lines(path):
        sources[str(line["data_source"] or "unnamed")].append(line)
    return dict(sorted(sources.items()))
