"""The record of each episode, as `rollouts/` and `validation/` hold it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np

from rlvlm.chat.conversation import Message, plain, with_opening
from rlvlm.episode import Episode, Group, Record
from rlvlm.errors import UserError
from rlvlm.settings import EvalSettings
from rlvlm.trainer.logs.calls import call_fields, image_numbers, views

#: What an episode's `Record` counts.
COUNTS = ("errors", "timeouts")
FOR_THE_REPORT = ("thumbnails", "image_numbers", "views")


def completion_lines(groups: Iterable[Group], pictures: bool = False) -> Iterator[dict[str, Any]]:
    """`pictures` adds what only the report shows: the fields in FOR_THE_REPORT."""
    for group in groups:
        for index, episode in enumerate(group.episodes):
            logged = {"metrics": episode.metrics, "extra": episode.extra}
            optional: dict[str, Any] = {name: values for name, values in logged.items() if values}
            if record := episode.record:
                optional["env"] = {
                    name: getattr(record, name) for name in (*COUNTS, "failure", "opening")
                }
                if record.agent:
                    optional["env"] |= {"abandoned": record.agent.abandoned}
                optional |= _for_the_report(group, episode, record) if pictures else {}
            if episode.contexts or (record and record.agent):
                optional["calls"] = [*call_fields(group, episode)]
            yield {
                "row": group.row,
                "sample": index,
                "group_seed": group.seed,
                "data_source": group.columns.get("data_source"),
                "prompt": (episode.prompt or group.prompt).text,
                "answer": group.columns["answer"],
                "completion": episode.text,
                "completion_ids": episode.id_array,
                "truncated": episode.truncated,
                "reward": episode.reward,
                "reward_parts": episode.reward_parts,
                "failed": episode.penalty_cause,
                "turns": episode.turns,
                "turn_rewards": episode.turn_rewards,
                "messages": _messages(group, episode),
                "sampled": episode.sampled_mask.view(np.int8),
            } | optional


def _for_the_report(group: Group, episode: Episode, record: Record) -> dict[str, Any]:
    """`image_numbers` has each thumbnail's number in the `views`, or None if no turn saw it."""
    if not (record.thumbnails or episode.contexts):
        return {}
    numbers = image_numbers(group, episode)
    return {
        "thumbnails": record.thumbnails,
        "image_numbers": [numbers.get(digest) for digest in record.image_digests],
        "views": views(group, episode),
    }


def sampled_tokens(line: dict[str, Any]) -> int:
    return int(np.count_nonzero(line["sampled"]))


def _messages(group: Group, episode: Episode) -> list[Message]:
    record = episode.record or Record([{"role": "assistant", "content": episode.text}])
    if record.agent:
        return [*record.agent.first_messages, *record.messages]
    return [*map(plain, with_opening(group.messages, record.opening)), *record.messages]


def env_metrics(lines: Iterable[dict[str, Any]]) -> dict[str, float]:
    """The mean of the turns, and the sum of each count. Nothing for single completions."""
    played = [(line["turns"], line["env"]) for line in lines if "env" in line]
    if not played:
        return {}
    names = [name for name in (*COUNTS, "abandoned") if name in played[0][1]]
    sums = {f"env/{name}": sum(counts[name] for _, counts in played) for name in names}
    return {"env/turns": fmean(turns for turns, _ in played)} | sums


def graded_part(parts: Collection[str], settings: EvalSettings) -> str | None:
    """The reward part that says whether a completion is correct. None is the total."""
    names = sorted(parts)
    if settings.part is None:
        return next((p for p in names if p.rpartition("/")[2] in ("accuracy", "acc")), None)
    if settings.part not in names:
        raise UserError(f"eval.part={settings.part} is not one of the parts: {', '.join(names)}.")
    return settings.part


def with_logged(metrics: dict[str, float], lines: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Adds the mean of what rewards gave to `log_metric`. No name replaces one of rlvlm's."""
    values = defaultdict[str, list[float]](list)
    for line in lines:
        for name, logged in line.get("metrics", {}).items():
            is_ours = name in metrics or name == "step" or name.startswith(("time/", "val/"))
            values[f"logged/{name}" if is_ours else name] += [
                v for v in logged if v is not None and math.isfinite(v)
            ]
    return metrics | {name: fmean(found) for name, found in values.items() if found}


def means(lines: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Over lines: `reward`, `reward/PART`, `length`, `truncated`, `failed` and `unscored`."""
    values = defaultdict(list)
    for line in lines:
        found = {f"reward/{name}": value for name, value in line["reward_parts"].items()}
        found |= {"reward": line["reward"], "unscored": line["reward"] is None}
        found["failed"] = line.get("failed") is not None
        found |= {"length": sampled_tokens(line), "truncated": line["truncated"]}
        for name, value in found.items():
            if value is not None:
                values[name].append(value)
    return {"reward": math.nan} | {name: fmean(found) for name, found in values.items()}
