"""Runs as each format version wrote them. These folders are never made again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from rlvlm.trainer.storage.checkpoint_format import FORMAT_VERSION
from tests.conftest import ROOT
from tests.resuming import stored
from tests.runs import REWARD, command, comparable, metrics, rollouts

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


@pytest.mark.parametrize("kind", ["fsdp", "lora", "megatron"])
def test_an_unfinished_run_goes_on_as_its_own_release_did(tmp_path, monkeypatch, capsys, kind):
    """Each has the records of four steps, and the checkpoint of the second."""
    theirs = ROOT / f"tests/stored/format_1/unfinished_{kind}"
    monkeypatch.chdir(copy := shutil.copytree(theirs.parent, tmp_path / "copy"))
    (copy / "reward.py").write_text(REWARD)
    ours, overrides = copy / theirs.name, [f"model.path={copy}/base"]
    overrides += [f"trainer.output_dir={ours}"]
    assert command("train", "--config-dir", ours, "--config-name", "config", *overrides) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    for step in (3, 4):
        lines = rollouts(ours, step)
        for line in lines:  # That release stripped every special token from a completion's text.
            assert line.pop("turns") == 1 and all(line.pop("sampled"))  # It had none of these.
            assert line.pop("group_seed") > 0
            assert line.pop("failed") is None and line.pop("turn_rewards") == [line["reward"]]
            assert line.pop("turn_advantages") == [pytest.approx(line["advantage"], rel=1e-6)]
            assert line.pop("messages")[-1] == {"role": "assistant", "content": line["completion"]}
            line["completion"] = line["completion"].replace("<|im_start|>", "")
            # The last bit of torch's square root differs between Intel's and AMD's CPUs.
            line["advantage"] = pytest.approx(line["advantage"], rel=1e-14, abs=0)
        assert lines == rollouts(theirs, step)
    # That release didn't have them.
    added = {
        "actor/tokens_computed",
        "actor/images_computed",
        "reward/failed",
        "groups/no_advantage",
    }
    assert metrics(ours)[-1].keys() == {*metrics(theirs)[-1], *added}
    for found, expected in zip(*(comparable(metrics(run)) for run in (ours, theirs)), strict=True):
        found = {name: value for name, value in found.items() if name not in added}
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-6)  # CPUs round differently.
