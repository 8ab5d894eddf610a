"""Runs as each format version wrote them. These folders are never made again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from rlvlm.trainer.run.checkpoint_format import FORMAT_VERSION
from tests.conftest import ROOT
from tests.resuming import stored
from tests.runs import command, metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled")]


@pytest.mark.parametrize("engine", ["fsdp", "megatron"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_gives_its_report_and_resumes_whole(tmp_path, monkeypatch, version, engine):
    copy = shutil.copytree(ROOT / f"tests/stored/format_{version}", tmp_path / "copy")
    monkeypatch.chdir(copy)
    run, lines = copy / engine, metrics(copy / engine)
    before = stored(run / "checkpoints/step_000002/actor")
    assert command("report", run) == 0 and "Name a number." in (run / "report.html").read_text()

    # A step with no learning rate and no gradient keeps the weights, and only decays the moments.
    expected = load_file(run / "model/model.safetensors")
    shutil.rmtree(run / "model")
    (copy / "flat.py").write_text("def f(completions: list[str], **_): return [0] * 3")
    overrides = [f"model.path={copy}/base", f"trainer.output_dir={run}", "trainer.steps=3"]
    overrides += ["actor.lr=0", "reward.functions=[flat.py:f]"]
    assert command("train", "--config-dir", run, "--config-name", "config", *overrides) == 0
    assert metrics(run)[:-1] == lines
    torch.testing.assert_close(load_file(run / "model/model.safetensors"), expected, rtol=0, atol=0)
    after = stored(run / "checkpoints/step_000003/actor")
    for moment, decay in [("exp_avg", 0.9), ("exp_avg_sq", 0.999)]:
        assert any(value.any() for value in before[moment].values())
        decayed = {name: value * decay for name, value in before[moment].items()}
        torch.testing.assert_close(after[moment], decayed, rtol=1e-5, atol=0)
