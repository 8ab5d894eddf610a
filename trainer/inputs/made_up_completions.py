"""Completions that are made up from a row's answer, to try reward functions before sampling."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.episode import Group
from rlvlm.errors import BadRow
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.trial import USUAL_ROWS
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.workers.user_code.scorer import Scorer

NONSENSE = "I don't know."
#: The most rows of a dataset that are tried, for a function that applies to few of them.
MOST_TRIAL_ROWS = 256


def trial_groups(datasets: Sequence[Dataset], encoder: PromptEncoder) -> Iterator[Group]:
    """A row of each data source, and then rows from all over, since a function may skip some."""
    for dataset in datasets:
        size = len(dataset.rows)
        spread = [
            i * size // count for count in (USUAL_ROWS, MOST_TRIAL_ROWS) for i in range(count)
        ]
        for index in dict.fromkeys([*dataset.sources.values(), *spread]):
            if index not in dataset.bad:
                with suppress(BadRow):  # It is reported when it is drawn.
                    row = dataset.rows[index]
                    yield replace(encoder.encode(row), full_row=row)


def trial_requests(
    groups: Iterable[Group], tokenizer: Any, scorer: Scorer
) -> Iterator[RewardRequest]:
    for group in groups:
        answer = first_accepted(group.columns["answer"])
        tagged = f"<think>So.</think> <answer>\\boxed{{{answer}}}</answer>"
        yield made_up_request(group, [str(answer), tagged, NONSENSE], tokenizer, scorer)


def made_up_request(
    group: Group, texts: list[str], tokenizer: Any, scorer: Scorer
) -> RewardRequest:
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    columns = dict(group.columns)
    if "completion_prefix" in columns:  # These texts are whole replies, so nothing precedes them.
        columns["completion_prefix"] = ""
    return RewardRequest(
        group.row,
        group.data_prompt,
        texts,
        ids,
        columns,
        group.image_paths,
        **scorer.extras_of(group),
    )


def first_accepted(answer: Any) -> Any:
    """The built-in rewards accept any text of a list."""
    is_list = isinstance(answer, list | tuple) and all(isinstance(one, str) for one in answer)
    return next((one for one in answer if one.strip()), answer) if is_list else answer
