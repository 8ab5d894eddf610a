"""Paths that the commands write to."""

import shutil

import pytest

from tests.conftest import ROOT
from tests.runs import command

STORED = ROOT / "tests/stored/format_2"
SETTINGS = [f"model.path={STORED}/base", f"data.train={STORED}/rows.jsonl"]
SETTINGS += [f"data.val={STORED}/rows.jsonl", "check.engines=false", "rollout=transformers"]
SETTINGS += ["trainer.steps=1", "trainer.prompts_per_step=1", "rollout.max_tokens=2"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "folder"),
    [
        (["train"], "s3://bucket/run"),
        (["train", "--multirun"], "gs://bucket/run"),
        (["eval"], "hf://someone/run"),
        (["check"], "file:///data/run"),
        (["check"], "simplecache::s3://bucket/run"),
        (["check"], "$SCRATCH/run"),
        (["check"], "~nobody-has-this-name/run"),
    ],
)
def test_an_output_dir_that_is_no_local_path_is_refused(tmp_path, capsys, words, folder):
    assert command(*words, *SETTINGS, f"trainer.output_dir='{folder}'") == 2
    assert f"trainer.output_dir={folder[:4]}" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("words", [["export"], ["report", "--output"]], ids=["export", "report"])
def test_export_and_report_refuse_an_address_and_expand_the_home_folder(
    tmp_path, monkeypatch, capsys, words
):
    shutil.copytree(STORED / "base", tmp_path / "base")
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    arguments = [words[0], STORED / "fsdp", *words[1:]]
    assert command(*arguments, "s3://bucket/result") == 2
    assert "s3://bucket/result is an address" in capsys.readouterr().err
    assert command(*arguments, "~/result") == 0 and (home / "result").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "home"]
