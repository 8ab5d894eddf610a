"""The run keeps the source that it started with, in every process."""

import importlib
import shutil
import sys

import torch

from rlvlm.algorithm.parts import loss_function, try_parts
from rlvlm.plugins import files
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer

REWARD = """
import importlib, multiprocessing, os, pathlib
import helper

def versions(_=None):
    from . import late
    data = pathlib.Path(__file__).with_name("data.txt").read_text()
    return 1 + helper.N + late.N + importlib.import_module("by" + "name").N + int(data)

def edited(solution_str):
    if solution_str == "crash":
        os._exit(1)
    if solution_str == "spawn":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(versions)
    return versions() if solution_str == "score" else int(solution_str)
"""
FILES = {
    "reward.py": REWARD,
    "helper.py": "N = 10",
    "late.py": "N = 100",
    "byname.py": "N = 1000",
    "data.txt": "0",
    "own_module.py": "import helper\ndef named(solution_str): return 1 + helper.N",
    "imported.py": "def given(solution_str): return 1",
    "unrelated.py": "def other(solution_str): return 1",
}


def group(*completions):
    return RewardRequest(0, "?", list(completions), [[0]] * len(completions), {})


def test_edits_during_a_run_change_only_the_next_runs_digests(tmp_path, monkeypatch):
    (first := tmp_path / "first").mkdir()
    for name, text in FILES.items():
        (first / name).write_text(text)
    moved = shutil.copytree(first, tmp_path / "moved")

    def scorer(folder):
        monkeypatch.setattr(sys, "path", [p for p in sys.path if str(tmp_path) not in p])
        sys.path.append(str(folder))
        specs = [f"{folder}/reward.py:edited", "own_module:named", f"{folder}/unrelated.py:other"]
        given = importlib.import_module("imported").given
        return Scorer(RewardSettings(processes=1), [*specs, "format", given])

    with scorer(first) as running:
        for name in ("reward.py", "helper.py", "byname.py", "own_module.py", "imported.py"):
            (first / name).write_text("\n" + FILES[name].replace("1", "2"))
        (first / "late.py").unlink()
        scores = running.score([group("crash", "score", "spawn", "oops")])
        assert scores.parts["edited"] == [[None, 1111, 1111, None]]
        assert scores.parts["named"] == [[11] * 4] and scores.parts["given"] == [[1] * 4]
        assert f"ValueError at {first}/reward.py:{REWARD.count(chr(10))}:" in scores.problems[1]
        before = running.digests()
    for name in ("late.py", "imported.py"):
        (moved / name).write_text(FILES[name].replace("1", "2"))
    with scorer(moved) as resumed:
        same = {name: before[name] == found for name, found in resumed.digests().items()}
    assert same == {"edited": False, "named": True, "other": True, "given": False}


POOLS = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def right(completion):
    try:
        return completion[0]["content"] == "yes"
    except TypeError:
        return 0

def pooled(completions, method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method[0])) as pool:
        return list(pool.map(right, completions))
"""


def test_a_function_may_start_a_pool_over_functions_of_its_own(tmp_path):
    (tmp_path / "pools.py").write_text(POOLS)
    exec(POOLS, script := {"__name__": "__main__"})
    groups = [group("yes", "no") for _ in range(3)]
    for one, method in zip(groups, (None, "spawn", "forkserver"), strict=True):
        one.columns["method"] = method
    functions = [f"{tmp_path}/pools.py:pooled", script["pooled"]]
    with Scorer(RewardSettings(processes=1), functions) as scorer:
        scorer.decide(groups)
        assert list(scorer.score(groups).parts.values()) == [[[1, 0]] * 3] * 2


def test_a_worker_that_starts_late_gets_the_loss_that_the_run_started_with(tmp_path):
    def write(scale):
        (tmp_path / "scale_of_loss.py").write_text(f"SCALE = {scale}")
        loss = "def loss(log_probs, old, advantages, mask): return SCALE * log_probs"
        (tmp_path / "mine.py").write_text(f"from scale_of_loss import SCALE\n{loss}")

    def start():
        settings = AlgorithmSettings(loss=f"{tmp_path}/mine.py:loss")
        return settings, try_parts(settings, has_teacher=False)

    def scale_in_a_worker(sent):
        settings, sources = sent
        files.forget()
        files.keep(sources)
        try:
            return loss_function(settings)(torch.ones(()), None, None, None)
        finally:
            files.forget()

    write(2)
    first = start()
    write(3)
    assert scale_in_a_worker(first) == 2
    assert scale_in_a_worker(start()) == 3
