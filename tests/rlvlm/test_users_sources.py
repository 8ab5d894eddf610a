"""Packages from `pip install --target`, which may lie beside the user's own files."""

import pickle
import sys

import pytest

from rlvlm.algorithm.parts import Loss, loss_function
from rlvlm.plugins.sources import read_sources
from rlvlm.settings.algorithm import AlgorithmSettings

FILES = {
    "mine.py": "import helper, theirs",
    "helper.py": "",
    "mine.egg-info/SOURCES.txt": "mine.py\nhelper.py\n",
    "theirs.py": "def loss(log_probs, old, advantages, mask): return -log_probs",
    "theirs-1.0.dist-info/RECORD": "theirs.py,,\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("theirs", None)


@pytest.mark.parametrize("is_relative", [False, True])
def test_they_are_not_the_users_code(folder, monkeypatch, is_relative):
    """They would be pickled by value with the user's functions."""
    monkeypatch.syspath_prepend("" if is_relative else folder)
    assert [*read_sources("mine")] == [str(folder / "mine.py"), str(folder / "helper.py")]


def test_a_worker_finds_them_where_the_driver_did(folder, monkeypatch):
    workers_path = [entry for entry in sys.path if entry]
    monkeypatch.syspath_prepend(folder)
    loss = Loss("theirs", pickle.dumps(__import__("theirs").loss))
    monkeypatch.setattr(sys, "path", workers_path)
    del sys.modules["theirs"]
    assert loss_function(AlgorithmSettings(), loss)(2, None, None, None) == -2
