"""The record of each episode, as `rollouts/` and `validation/` hold it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from rlvlm.episode import Group


def completion_lines(groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for index, episode in enumerate(group.episodes):
            yield {
                "row": group.row,
                "sample": index,
                "data_source": group.columns.get("data_source"),
                "prompt": group.prompt.text,
                "answer": group.columns["answer"],
                "completion": episode.text,
                "completion_ids": episode.ids,
                "truncated": episode.truncated,
                "reward": episode.reward,
                "reward_parts": episode.reward_parts,
            }


def means(lines: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Over completion records: `reward`, `reward/PART`, `length`, `truncated` and `unscored`."""
    values = defaultdict(list)
    for line in lines:
        found = {f"reward/{name}": value for name, value in line["reward_parts"].items()}
        found |= {"reward": line["reward"], "unscored": line["reward"] is None}
        found |= {"length": len(line["completion_ids"]), "truncated": line["truncated"]}
        for name, value in found.items():
            if value is not None:
                values[name].append(value)
    return {"reward": math.nan} | {name: fmean(found) for name, found in values.items()}
