"""Gives a batch its rewards, and describes a scored batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.batch import collate, completions, rows_of
from rlvlm.console import warn
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.rewards.scorer import Group, Scorer


class Rewards:
    def __init__(self, scorer: Scorer, spec: ModelSpec) -> None:
        self.scorer = scorer
        self.spec = spec

    def score(self, batch: TensorDict, forgiving: bool = False) -> TensorDict:
        """Adds `rewards` (NaN where there is none), and `scored`: the texts and reward parts."""
        rows, groups = rows_of(batch), []
        for row, group in zip(rows, completions(batch), strict=True):
            ids, about = [completion.tolist() for completion in group], row["about"]
            texts = [self.spec.decode(completion) for completion in ids]
            groups.append(Group(int(row["row"]), about.prompt, texts, ids, about.columns))
        scores = self.scorer.score(groups, forgiving)
        for problem in scores.problems:
            warn(problem)
        for index, (row, scored) in enumerate(zip(rows, groups, strict=True)):
            totals = [math.nan if total is None else total for total in scores.total[index]]
            row["rewards"] = torch.tensor(totals, dtype=torch.float64)
            parts = {name: values[index] for name, values in scores.parts.items()}
            row["scored"] = {"texts": scored.completions, "parts": parts}
        return collate(rows)


def completion_lines(batch: TensorDict) -> Iterator[dict[str, Any]]:
    """A record of each completion of a scored batch."""
    for row, group in zip(rows_of(batch), completions(batch), strict=True):
        about, scored = row["about"], row["scored"]
        for index, ids in enumerate(group):
            reward = float(row["rewards"][index])
            line = {
                "row": int(row["row"]),
                "sample": index,
                "data_source": about.columns.get("data_source"),
                "prompt": about.text,
                "answer": about.columns["answer"],
                "completion": scored["texts"][index],
                "completion_ids": ids.tolist(),
                "truncated": bool(row["truncated"][index]),
                "reward": None if math.isnan(reward) else reward,
                "reward_parts": {name: part[index] for name, part in scored["parts"].items()},
            }
            if "advantages" in row:
                line["advantage"] = float(row["advantages"][index])
            yield line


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
