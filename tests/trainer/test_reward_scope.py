"""`reward.scope=step`: one call with all of a step's completions, as in TRL and verl."""

import pytest

import rlvlm
from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.settings.reward import RewardSettings
from tests.runs import rollouts, text_run
from tests.scoring import Scorer


def requests(*groups):
    return [
        RewardRequest(row, f"Q{row}", texts, [[1]] * len(texts), {"answer": 10 * row})
        for row, texts in enumerate(groups)
    ]


def in_trl(prompts, completions: list[str], answer, trainer_state, log_extra, **columns):
    log_extra("prompt", prompts)
    return [100 * len(completions) + a + int(c) for c, a in zip(completions, answer, strict=True)]


def in_verl(data_sources, solution_strs, ground_truths, extra_infos):
    pairs = zip(solution_strs, ground_truths, strict=True)
    return [100 * len(solution_strs) + answer + int(text) for text, answer in pairs]


def in_easyr1(reward_inputs):
    size = 100 * len(reward_inputs)
    return [{"overall": size + x["ground_truth"] + int(x["response"])} for x in reward_inputs]


async def awaited(completions: list[str], answer, **columns):
    return [100 * len(completions) + a + int(c) for c, a in zip(completions, answer, strict=True)]


def test_each_convention_gets_the_whole_step_and_a_failure_costs_only_its_completion():
    functions = [in_trl, in_verl, in_easyr1, awaited, in_verl]
    settings = RewardSettings(processes=1, scope=["step"] * 4 + ["group"])
    with Scorer(settings, functions) as scorer:
        scores = scorer.score(requests(["1", "2"], ["3"], ["4", "5"]))
        for name in ("in_trl", "in_verl", "in_easyr1", "awaited"):
            assert scores.parts[name] == [[501, 502], [513], [524, 525]]
        assert scores.parts["in_verl_2"] == [[201, 202], [113], [224, 225]]
        assert scores.logged[2, 1][0].extra == {"prompt": "Q2"}
        scores = scorer.score(requests(["1", "2"], ["no number"], ["4", "5"]))
        assert scores.parts["in_trl"] == [[401, 402], [None], [424, 425]]
        assert [*scores.blamed] == [(1, 0)]


def test_a_function_that_needs_several_is_tried_again_and_its_own_error_is_named():
    calls = []

    def spread(completions: list[str], **columns):
        calls.append(len(completions))
        if len(calls) == 1 or ("down" in completions and len(completions) > 1):
            raise ConnectionError("the server is down")
        return [1 / (len(completions) - 1)] * len(completions)

    with Scorer(RewardSettings(processes=1, scope=["step"]), [spread]) as scorer:
        assert scorer.score(requests(["a", "b"], ["c"])).total == [[0.5, 0.5], [0.5]]
        (problem,) = scorer.score(requests(["a", "b"], ["down"])).problems
        assert "3 completions in all" in problem and "the server is down" in problem


def test_a_function_of_one_completion_has_no_step():
    with (
        pytest.raises(UserError, match="reward.scope: .* takes one completion at a time"),
        Scorer(RewardSettings(scope=["step"]), [lambda solution_str, ground_truth: 1]),
    ):
        pass
    with pytest.raises(UserError, match="reward.scope: 2 given for 1 functions"):
        Scorer(RewardSettings(scope=["step", "group"]))


@pytest.mark.slow
def test_a_run_says_what_a_call_gets_and_that_it_had_no_gradient(tiny, tmp_path, local, capsys):
    def size(completions: list[str], **columns):
        return [len(completions)] * len(completions)

    run = [*text_run(tiny, tmp_path), "trainer.steps=1", "trainer.save_every=0"]
    assert {line["reward"] for line in rollouts(rlvlm.train(run, rewards=[size]), 1)} == {3}
    assert "set its reward.scope to step" in (said := capsys.readouterr().out)
    assert "no gradient" in said.partition("Step 1/1  ")[2].splitlines()[0]
    assert "Warning: This run had no gradient from its rewards" in said
    run += ["reward.scope=[step]", f"trainer.output_dir={tmp_path}/step"]
    run += ["algorithm.entropy_coef=0.1"]  # That has a gradient, but not from the rewards.
    assert {line["reward"] for line in rollouts(rlvlm.train(run, rewards=[size]), 1)} == {9}
    assert "called once for each step" in (said := capsys.readouterr().out)
    assert "reward.scope" not in said and "had no gradient from its rewards" in said
