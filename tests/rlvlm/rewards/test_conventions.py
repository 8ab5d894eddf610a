import pytest

from rlvlm.errors import UserError
from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer

REWARDS = """
import asyncio

def grade(text, answer):
    return (text == answer) + len(text) / 8

def native(completions, answer, **columns):
    return [grade(c, a) for c, a in zip(completions, answer)]

def verl(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "shapes" and extra_info == {"index": 1, "image_sizes": [(4, 2)]}
    return grade(solution_str, ground_truth)

def verl_dict(data_source, solution_str, ground_truth, **kwargs):
    return {"score": grade(solution_str, ground_truth), "length": len(solution_str), "pred": "x"}

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [grade(c, a) for c, a in zip(solution_strs, ground_truths)]

def trl(prompts, completions, completion_ids, solution, log_metric, **kwargs):
    log_metric("calls", 1)
    if not isinstance(prompts[0], str):
        assert prompts[0] == [{"role": "user", "content": "How many?"}]
        completions = [message["content"] for [message] in completions]
    return [grade(c, a) for c, a in zip(completions, solution)]

def r1v(completions, solution, **kwargs):
    return [grade(c[0]["content"], a) for c, a in zip(completions, solution)]

def easyr1(reward_inputs):
    return [easyr1_single(one) for one in reward_inputs]

def easyr1_single(reward_input):
    assert reward_input["response_length"] == len(reward_input["response"])
    return {"overall": grade(reward_input["response"], reward_input["ground_truth"])}

async def async_native(completions, answer):
    await asyncio.sleep(0)
    return native(completions, answer)

async def async_verl(data_source, solution_str, ground_truth, extra_info):
    await asyncio.sleep(0)
    return grade(solution_str, ground_truth)
"""
CONVENTIONS = {
    "native": "native",
    "verl": "verl",
    "verl_dict": "verl",
    "verl_batch": "verl_batch",
    "trl": "trl",
    "r1v": "trl_chat",
    "easyr1": "easyr1",
    "easyr1_single": "easyr1_single",
    "async_native": "native",
    "async_verl": "verl",
}


def test_the_same_reward_scores_the_same_in_every_convention(tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    settings = RewardSettings([f"{tmp_path}/mine.py:{name}" for name in CONVENTIONS], processes=1)
    columns = {"answer": "3", "solution": "3", "data_source": "shapes"}
    columns |= {"extra_info": {"index": 1}, "image_sizes": [(4, 2)]}
    chat = [{"role": "user", "content": [{"type": "text", "text": "How many?"}]}]
    groups = [
        RewardRequest(0, prompt, ["3", "four"], [[0], [0] * 4], columns)
        for prompt in ("How?", chat)
    ]
    with Scorer(settings) as scorer:
        scorer.decide(groups)
        scores = scorer.score(groups)
        for reward, (name, convention) in zip(scorer.rewards, CONVENTIONS.items(), strict=True):
            assert reward.describe().startswith(f"{name}: weight 1, {convention} convention")
    expected = {name: [[1.125, 0.5]] * 2 for name in CONVENTIONS}
    assert scores.parts == expected | {"verl_dict/length": [[1, 4]] * 2}
    assert scores.total == [[11.25, 5.0]] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda predict, ground_truth: 0,
        lambda *args, **kwargs: 0,
        lambda completions, solution_str: 0,
    ],
)
def test_an_unclear_convention_is_never_guessed(function):
    with (
        pytest.raises(UserError, match="reward.conventions: can't tell"),
        Scorer(RewardSettings(), [function]),
    ):
        pass


def test_a_stated_convention_is_used():
    settings = RewardSettings(conventions=["easyr1", "verl", "native"], processes=1)
    functions = [
        lambda batch: [len(one["response"]) for one in batch],
        lambda **arguments: len(arguments["solution_str"]),
        lambda texts, **columns: [len(text) for text in texts],
    ]
    with Scorer(settings, functions) as scorer:
        assert scorer.score([RewardRequest(0, "", ["ab"], [[0]], {"answer": None})]).total == [[6]]
