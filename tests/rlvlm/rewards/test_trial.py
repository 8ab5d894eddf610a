"""Functions with one signature, of which some want strings and some want message lists."""

import json
import re
from contextlib import suppress
from functools import partial

import orjson
import pytest

from rlvlm.errors import UserError
from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer

CHAT = [{"role": "user", "content": "Which?"}]


def content_of(completion):
    return completion[-1]["content"]


def r1v(completions, solution, **kwargs):
    return [c[0]["content"] == s for c, s in zip(completions, solution, strict=True)]


def through_a_helper(completions, scale=0, **kwargs):
    return [scale * (content_of(c) == "yes") for c in completions]


def annotated(completions: list[list[dict[str, str]]], **kwargs):
    return [c[0]["content"] == "yes" for c in completions]


class AnObject:
    def __call__(self, completions):
        return [c[0]["content"] == "yes" for c in completions]


def swallowing(read):
    def reward(completions, **kwargs):
        scores = [0] * len(completions)
        for i, completion in enumerate(completions):
            with suppress(Exception):
                scores[i] = read(completion) == "yes"
        return scores

    return reward


def unpacked(completion):
    [message] = completion
    return message["content"]


def matched(completion):
    match completion:
        case [{"content": text}]:
            return text


def from_the_second_row(completions, task, **kwargs):
    if task[0] == "first":  # The number of turns, which a string would give wrongly.
        return [len(c) - i for i, c in enumerate(completions)]
    return swallowing(content_of)(completions)


def with_prompts(prompts, completions, **kwargs):
    assert prompts[0][0]["content"] == "Which?"
    return swallowing(content_of)(completions)


def prompts_first(completions, **kwargs):
    assert kwargs["prompts"][0] == CHAT
    return [c[0]["content"] == "yes" for c in completions]


async def awaited(completions, **kwargs):
    return swallowing(content_of)(completions)


def reads_a_column(completions, messages, **columns):
    return [c == "yes" and messages[0][0]["content"] == "Which?" for c in completions]


def reads_a_judges_reply(completions, **columns):
    replies = [json.loads(json.dumps([{"content": c}])) for c in completions]
    return [reply[0]["content"] == "yes" for reply in replies]


def reads_the_prompt(completions, prompt):
    return [c == "yes" and prompt[0] in ("Which?", CHAT) for c in completions]


def declared(completions: list[str]):
    return [(content_of(c) if isinstance(c, list) else c) == "yes" for c in completions]


WANTS = {
    "trl_chat": [
        *(r1v, partial(through_a_helper, scale=1), annotated, AnObject(), awaited),
        *(from_the_second_row, with_prompts, prompts_first),
        *map(swallowing, (content_of, unpacked, matched)),
        swallowing(lambda c: c[0].get("content")),
        swallowing(lambda c: "".join(m["content"] for m in c)),
        swallowing(lambda c: next(reversed(c))["content"]),
        swallowing(lambda c: isinstance(c, list) and c[0]["content"]),
        swallowing(lambda c: type(c) is list and c[0]["content"]),
    ],
    "native": [
        swallowing(lambda c: c[0]["content"] if isinstance(c, list) else c),
        swallowing(lambda c: not c.startswith("`") and orjson.loads(type(c)(f'"{c}"'))),
        lambda completions: [(type(c) is str) + (c == "yes") - 1 for c in completions],
        *(reads_a_column, reads_a_judges_reply, reads_the_prompt, declared),
        lambda completions: [type(c) is str and c == "yes" for c in completions],
        lambda completions: [c[0] == "y" and list(c)[-1] == "s" for c in completions],
        swallowing(lambda c: c if c == "yes" else c["label"]),
        lambda completions: [bool(re.match("y", c)) for c in completions],
        lambda completions: [not isinstance(c, dict) and len(c) == 3 for c in completions],
    ],
    "trl": [lambda prompts, completions: [c in ("yes", chat("yes")) for c in completions]],
}


def chat(text):
    return [{"role": "assistant", "content": text}]


def test_each_function_gets_the_form_that_it_reads():
    groups = [
        RewardRequest(row, prompt, ["yes", "no"], [[0], [0]], {"solution": "yes", "task": task})
        for row, (prompt, task) in enumerate([("Which?", "first"), ("Which?", "b"), (CHAT, "b")])
    ]
    for group in groups:
        group.columns["messages"] = CHAT
    functions = [function for own in WANTS.values() for function in own]
    with Scorer(RewardSettings(processes=1), functions) as scorer:
        scorer.decide(groups)
        scores = scorer.score(groups)
        conventions = [reward.convention for reward in scorer.rewards]
    assert scores.parts == dict.fromkeys(scores.parts, [[1, 0]] * 3)
    assert conventions == [name for name, own in WANTS.items() for _ in own]


def test_a_function_that_reads_neither_form_is_refused_before_training():
    functions = [lambda completions: [c.count("!") for c in completions]]
    functions.append(swallowing(lambda c: c["content"]))
    refused = pytest.raises(UserError, match="reward.conventions: can't tell whether reward ")
    with Scorer(RewardSettings(processes=1), functions) as scorer, refused:
        scorer.decide([RewardRequest(0, "", ["yes", "no"], [[0], [0]], {})])


def test_a_trl_function_that_takes_both_forms_keeps_its_string_prompts():
    def both(prompts, completions):
        texts = [content_of(c) if isinstance(c, list) else c for c in completions]
        return ["Which" in p and text == "yes" for p, text in zip(prompts, texts, strict=True)]

    groups = [RewardRequest(0, "Which?", [text], [[0]], {}) for text in ("no", "yes")]
    with Scorer(RewardSettings(processes=1), [both]) as scorer:
        scorer.decide(groups)
        assert scorer.score(groups).total == [[0], [1]]
