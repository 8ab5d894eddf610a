"""`async` functions run at once, across groups, and one's fault costs the others nothing."""

import asyncio
import os
import sys
import time

import pytest

from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer


def group(*completions, row=0):
    return RewardRequest(row, "?", list(completions), [[0]] * len(completions), {})


@pytest.mark.parametrize(
    ("alone", "settings", "most"),
    [
        (True, {}, 256),
        (False, {}, 40),
        (True, {"concurrency": 3}, 3),
        (False, {"concurrency": 5}, 5),
        (True, {"concurrency": 7, "processes": 2}, 7),
    ],
)
def test_as_many_calls_as_allowed_are_in_flight(tmp_path, alone, settings, most):
    async def wait_for_the_others():
        """No call ends before so many have begun, so fewer at once would time out."""
        with (tmp_path / "events").open("a") as events:
            events.write("+")
        while (tmp_path / "events").stat().st_size < most:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.005)
        with (tmp_path / "events").open("a") as events:
            events.write("-")
        return 1

    async def each(solution_str):
        return await wait_for_the_others()

    async def whole(completions):
        return [await wait_for_the_others()] * len(completions)

    with Scorer(
        RewardSettings(**{"processes": 1} | settings), [each if alone else whole]
    ) as scorer:
        assert scorer.score([group(*"abcdefgh")] * 40).total == [[1] * 8] * 40
    events = (tmp_path / "events").read_text()
    assert len(events) == 2 * 40 * (8 if alone else 1)
    assert max(2 * events[:end].count("+") - end for end in range(len(events))) == most


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "ValueError"),
        ("exits", "SystemExit"),
        ("waits", "lower reward.concurrency"),
        ("blocks", "reward.timeout_s"),
        ("crashes", "exit code 3"),
    ],
)
def test_only_the_completion_at_fault_loses_its_score(fault, cause):
    async def reward(solution_str):
        await asyncio.sleep(999 if solution_str == "waits" else 0.01)
        time.sleep(999 * (solution_str == "blocks"))
        {"exits": sys.exit, "crashes": os._exit}.get(solution_str, int)(3)
        return float(solution_str)

    with Scorer(RewardSettings(processes=1, timeout_s=0.5), [reward]) as scorer:
        scores = scorer.score([group("1", "2"), group("3", fault, row=1), group("4", "5")])
        assert scores.total == [[1, 2], [3, None], [4, 5]]
        assert len(scores.problems) == 1 and cause in scores.problems[0]
        assert scorer.score([group("6", "7")]).total == [[6, 7]]


def test_a_function_that_blocks_its_loop_does_not_make_the_others_late():
    async def reward(solution_str):
        for _ in range(2):
            time.sleep(0.02)
            await asyncio.sleep(0)
        return 1

    with Scorer(RewardSettings(processes=1, timeout_s=1), [reward]) as scorer:
        assert scorer.score([group(*"abcdefgh")] * 5).total == [[1] * 8] * 5


def test_a_slow_async_function_holds_up_no_plain_one(tmp_path):
    async def patient(completions):
        while len(list(tmp_path.iterdir())) < 3:
            await asyncio.sleep(0.01)
        return [1]

    def plain(completions):
        (tmp_path / completions[0]).touch()
        return [2]

    with Scorer(RewardSettings(processes=1), [patient, plain]) as scorer:
        assert scorer.score([group(name) for name in "abc"]).total == [[3]] * 3


def test_a_call_that_its_process_cannot_read_does_not_wait_for_its_deadline():
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    async def reward(completions, **columns):
        return [1]

    with Scorer(RewardSettings(processes=1, timeout_s=9999), [reward]) as scorer:
        broken = RewardRequest(1, "?", ["b"], [[0]], {"odd": Unreadable()})
        with pytest.raises(ValueError, match="not a number"):
            scorer.score([broken])
