import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from omegaconf import OmegaConf

from rlvlm.errors import UserError
from rlvlm.settings import ModelSettings, Settings
from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer


def group(*completions, row=0, **columns):
    return RewardRequest(
        row, "?", list(completions), [[0]] * len(completions), {"answer": 3, **columns}
    )


def score(functions, *groups, **settings):
    with Scorer(RewardSettings(**{"processes": 1, **settings}), functions) as scorer:
        return scorer.score(list(groups))


def test_weights_kwargs_and_parts():
    scale = 2
    scores = score(
        ["accuracy", "format", lambda completions, bonus: [scale * bonus] * len(completions)],
        group("3", "Three.", "4", pattern="a column, not the option"),
        weights=[1, 0.5, -0.25],
        kwargs={"format": {"pattern": r"\d"}, "bonus": 1},
    )
    assert scores.parts == {"accuracy": [[1, 1, 0]], "format": [[1, 0, 1]], "lambda": [[2, 2, 2]]}
    assert (scores.total, scores.problems) == ([[1, 0.5, 0]], [])


def test_no_score_leaves_a_function_out_and_a_failure_voids_the_total():
    def first(completions):
        return [None if c == "none" else float(c) for c in completions]

    def second(completions, task):
        return [10 if name == "b" else None for name in task]

    groups = group("1", "none", "nan", "inf"), group("1", "none", "oops", "eh", row=7, task="b")
    scores = score([first, second], *groups)
    assert scores.total == [[1, None, None, None], [11, 10, None, None]]
    assert [*scores.blamed] == [(0, 2), (0, 3), (1, 2), (1, 3)] and scores.blamed[1, 2].earned == 10
    nan, infinity, problem = scores.problems
    assert "its score is nan" in nan and "its score is inf" in infinity
    assert problem.startswith("first failed on row 7 (2 completions in all): ValueError at ")
    assert f"{__file__}:{first.__code__.co_firstlineno + 1}: could not convert" in problem


def test_a_function_with_no_weight_is_only_logged():
    functions = ["accuracy", lambda completions: [int(c) for c in completions]]
    scores = score(functions, group("4", "three"), weights=[1, 0])
    assert (scores.total, scores.parts["lambda"]) == ([[0, 1]], [[4, None]])


def test_a_hang_or_a_crash_costs_one_score():
    def reward(solution_str):
        if solution_str == "hang":
            re.match(r"(a+)+$", "a" * 99 + "b")
        if solution_str == "crash":
            os._exit(9)
        if solution_str == "exit":
            sys.exit()
        return 1

    scores = score([reward], group("a", "hang", "b", "crash", "exit", "c"), timeout_s=1)
    assert scores.total == [[1, None, 1, None, None, 1]]
    assert "no result after 1 s (reward.timeout_s)" in scores.problems[0]
    assert "exit code 9" in scores.problems[1]


def test_a_function_that_compares_completions_still_sees_the_others():
    def share(completions):
        return [int(c) / sum(map(int, completions)) for c in completions]

    assert score([share], group("1", "x", "3")).total == [[0.25, None, 0.75]]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions: 1 / 0, "ZeroDivisionError at .*test_scorer.py"),
        (lambda completions, label: [], "missing 1 required .* 'label'"),
        (lambda completions: 1.0, "not a list"),
        (lambda completions: [1.0], "returned 1 scores for 2"),
        (lambda solution_str: "1", "not a number"),
        (lambda solution_str: {"acc": 1}, "without 'score'"),
    ],
)
def test_failing_on_everything_stops_the_run(function, cause):
    with pytest.raises(UserError, match=f"lambda.* all 2 completions. Row 5: .*{cause}"):
        score([function], group("a", "b", row=5))


def test_a_function_that_only_hangs_is_not_waited_for_on_every_row():
    with pytest.raises(UserError, match="all 4 completions.*reward.timeout_s"):
        score([lambda solution_str: time.sleep(99)], *[group("a")] * 99, timeout_s=0.05)


def test_signals_work_when_scoring_from_a_thread_and_prints_come_through(capsys):
    def reward(completions):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print("graded")
        return [1] * len(completions)

    with ThreadPoolExecutor() as threads:
        scorer = threads.submit(Scorer, RewardSettings(processes=1), [reward]).result()
    with scorer, ThreadPoolExecutor() as threads:
        for _ in range(2):
            assert threads.submit(scorer.score, [group("a")]).result().total == [[1]]
    assert capsys.readouterr().out == "graded\n" * 2


def test_groups_run_in_parallel_in_processes_that_persist(tmp_path):
    def meet(completions):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return [os.getpid()]

    with Scorer(RewardSettings(processes=2), [meet]) as scorer:
        pids = {pid for _ in range(3) for [pid] in scorer.score([group("a")] * 2).total}
    assert len(pids) == 2
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_scores_do_not_depend_on_the_number_of_processes():
    functions = [lambda solution_str: random.random() + hash(solution_str) % 9]
    groups = [group("a", "b", row=row) for row in range(4)]
    assert score(functions, *groups) == score(functions, *groups, processes=2)


DRIVER = """
import os, re, subprocess, sys
from pathlib import Path
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.settings.reward import RewardSettings
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.user_code.scorer import Scorer

def hang(completions):
    child = subprocess.Popen(["sleep", "99"], start_new_session=True)
    Path("pids").write_text(f"{os.getppid()} {os.getpid()} {child.pid}\\n")
    re.match(r"(a+)+$", "a" * 99 + "b")

with open("runs", "a") as runs:
    runs.write("x")
scorer = Scorer(RewardSettings(timeout_s=999), [hang])
scorer.wait_until_loaded()
wait(scorer.score_batch([RewardRequest(0, "", ["a"], [[0]], {})]))
"""


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("The condition never held.")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_a_script_that_has_no_main_guard(tmp_path, ending):
    # A shell's background jobs inherit an ignored SIGINT.
    handle = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "driver.py").write_text(handle + DRIVER)
    pids = tmp_path / "pids"
    driver = subprocess.Popen([sys.executable, "driver.py"], cwd=tmp_path)
    try:
        wait_until(lambda: pids.exists() and pids.read_text().endswith("\n"))
        driver.send_signal(ending)
        driver.wait(30)
    finally:
        driver.kill()
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()))
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"functions": []}, "reward.functions: give at least one"),
        ({"functions": ["acuracy"]}, "reward.functions: 'acuracy'.*accuracy, format, iou"),
        ({"functions": ["absent.py:f"]}, "reward.functions: the file absent.py"),
        ({"functions": ["json:absent"]}, "reward.functions: json has no function"),
        ({"weights": [1, 2]}, "reward.weights: 2 given for 1"),
        ({"weights": [float("nan")]}, "reward.weights"),
        ({"weights": [0]}, "reward.weights"),
        ({"conventions": ["swift"]}, "reward.conventions=swift"),
        ({"kwargs": {"treshold": 1}}, "reward.kwargs.treshold"),
        ({"kwargs": {"accuracy": {"x": 1}}}, "reward.kwargs.accuracy.x"),
        ({"timeout_s": 0}, "reward.timeout_s"),
        ({"processes": 0}, "reward.processes"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        Settings(ModelSettings("any"), reward=RewardSettings(**settings)).validate()
        with Scorer(RewardSettings(**settings)):
            pass


def test_a_function_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(UserError, match="lambda can't be sent"):
        Scorer(RewardSettings(), [lambda completions: lock])


def test_settings_from_omegaconf_reach_a_builtin_with_both_image_sizes():
    overrides = ["functions=[iou,iou]", "kwargs.iou.completion_space=model", "processes=1"]
    config = OmegaConf.merge(
        OmegaConf.structured(RewardSettings), OmegaConf.from_dotlist(overrides)
    )
    row = group(
        "[0, 0, 5, 5]", answer=[0, 0, 10, 10], image_sizes=[(20, 20)], model_image_sizes=[(10, 10)]
    )
    with Scorer(OmegaConf.to_object(config)) as scorer:
        assert scorer.score([row]).parts == {"iou": [[1]], "iou_2": [[0.25]]}


def test_importing_is_light():
    code = "import sys, rlvlm.workers.user_code.child, rlvlm.workers.user_code.reward_calls\n"
    code += "assert not {'sympy', 'torch', 'ray'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
