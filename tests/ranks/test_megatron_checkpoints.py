"""What a Megatron checkpoint holds, where it loads, and the host memory that it takes."""

import sys

import pytest
import torch
from safetensors.torch import load_file

import rlvlm
from rlvlm.algorithm.updates import add_advantages
from rlvlm.errors import TrainingError
from rlvlm.models.spec import ModelSpec
from tests import megatron_probes as probes
from tests import tiny as tiny_models
from tests.conftest import ROOT, extra
from tests.engines import MAX_TOKENS, RecordingFsdp, made_up_rollout
from tests.megatron_probes import on_each
from tests.processes import shell
from tests.ranks import test_megatron
from tests.resuming import assert_resumes, stored
from tests.rows import mixed_rows
from tests.runs import small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
start = test_megatron.start
FROZEN = "model.freeze_vision=true"


@pytest.fixture(autouse=True)
def more_layouts(monkeypatch):
    monkeypatch.setitem(test_megatron.LAYOUTS, "DP3", (3, [], 1))
    monkeypatch.setitem(test_megatron.LAYOUTS, "DP4", (4, [], 1))
    monkeypatch.setitem(test_megatron.LAYOUTS, "PPxDP", (4, [test_megatron.PP], 1))


def updated(group):
    batch = made_up_rollout(ModelSpec(group.setup.model), mixed_rows("image"))
    group.update(add_advantages(batch, group.setup.algorithm, MAX_TOKENS), 1e-2)
    return group


def weights(group):
    return group.call(RecordingFsdp.state)[0]


def saved(group, folder):
    folder.mkdir()
    group.save_checkpoint(folder)
    return stored(folder)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "first", "second", "dtype", "options"),
    [
        ("qwen3_vl_moe-untied", "TPxEPxDP", "PPxDP", torch.bfloat16, [FROZEN]),
        extra("qwen3_vl_moe-tied", "PPxDP", "TP", torch.bfloat16, []),
        extra("qwen3_vl_moe-tied", "TP", "EP", torch.float32, []),
        extra("qwen2_5_vl-untied", "DP3", "TPxPP", torch.float32, [FROZEN]),
        extra("qwen3_vl-tied", "TPxPP", "DP3", torch.bfloat16, []),
    ],
)
def test_both_formats_hold_the_same_state_and_load_whole_in_another_layout(
    start, tiny, tmp_path, model, first, second, dtype, options
):
    """Megatron's own gathering says what each tensor must be."""
    group = updated(start(tiny(model), first, *options, dtype=dtype))
    expected, state = weights(group), saved(group, tmp_path / "2")
    (tmp_path / "1").mkdir()
    on_each(group, probes.save_format_1, tmp_path / "1")
    gathered = stored(tmp_path / "1")
    gathered["weights"] = {k: v for k, v in gathered["weights"].items() if ".state.param." in k}
    assert_same(state, gathered)
    assert any("tower" in key for key in state["weights"]) == (FROZEN not in options)

    for version in "12":
        group = start(tiny(model), second, *options, dtype=dtype)
        group.load_checkpoint(tmp_path / version, 1)
        assert_same(weights(group), expected)
        assert_same(saved(group, tmp_path / f"{version} again"), state)


@pytest.mark.extra
@pytest.mark.parametrize("theirs", ["saved", "loaded"])
def test_transformer_engines_names_and_the_local_ones_load_each_other(
    start, tiny, tmp_path, theirs
):
    group = updated(start(tiny("qwen3_vl_moe"), "ONE"))
    if theirs == "saved":
        on_each(group, probes.take_transformer_engines_names)
    expected, state = weights(group), saved(group, tmp_path / "2")
    (tmp_path / "1").mkdir()
    on_each(group, probes.save_format_1, tmp_path / "1")
    assert any("pre_mlp" in key for key in stored(tmp_path / "1")["exp_avg"]) == (theirs == "saved")
    for version in "12":
        group = start(tiny("qwen3_vl_moe"), "ONE")
        if theirs == "loaded":
            on_each(group, probes.take_transformer_engines_names)
        group.load_checkpoint(tmp_path / version, 1)
        assert_same(weights(group), expected)
        assert_same(saved(group, tmp_path / f"{version} again"), state)


@pytest.mark.extra
def test_an_untied_model_in_bf16_resumes_bit_for_bit_on_four_ranks(start, tiny, tmp_path):
    def group():
        return start(tiny("qwen3_vl_moe-untied"), "TPxEPxDP", dtype=torch.bfloat16)

    assert_resumes(group, group, tmp_path, tolerance=0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_loads_on_other_ranks_and_without_an_optimizer(
    start, tmp_path, version
):
    root = ROOT / f"tests/stored/format_{version}"
    folder = root / "megatron/checkpoints/step_000002/actor"
    group = start(root / "base", "DP")
    group.load_checkpoint(folder, 2)
    for kind, found in saved(group, tmp_path / "again").items():
        assert_same(found, {k: v for k, v in stored(folder)[kind].items() if "optimizer." in k})
    group = start(root / "base", "ONE", trains=False)
    on_each(group, probes.load_weights, folder)
    assert_same(weights(group), load_file(root / "megatron/model/model.safetensors"))


def test_another_models_checkpoint_is_refused(start, tiny):
    folder = ROOT / "tests/stored/format_2/megatron/checkpoints/step_000002/actor"
    with pytest.raises(TrainingError, match=r"can't be loaded: It has no optimizer\S+ of shape"):
        start(tiny("llama"), "ONE").load_checkpoint(folder, 2)


@pytest.mark.extra
def test_one_process_exports_what_four_ranks_saved(pooled, tiny, tmp_path):
    run = [*small_run(tiny("qwen3_vl_moe"), tmp_path), "actor=megatron", "actor.workers=4", FROZEN]
    run += [test_megatron.TP, test_megatron.EP, "model.dtype=bfloat16", "algorithm.kl_coef=0"]
    folder = rlvlm.train(run)
    shell(sys.executable, "-m", "rlvlm", "export", folder, tmp_path / "exported")
    models = (tmp_path / "exported", folder / "model")
    assert_same(*(load_file(model / "model.safetensors") for model in models))


@pytest.mark.extra
@pytest.mark.parametrize("layout", ["DP", "DP4"])
def test_saving_and_loading_take_less_host_memory_than_half_a_ranks_own_state(
    start, tmp_path, monkeypatch, layout
):
    """With 72 million weights, beside which the rest of a worker's memory is steady."""
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 8}
    monkeypatch.setattr(tiny_models, "TEXT", tiny_models.TEXT | sizes | {"vocab_size": 40000})
    model = tiny_models.build("llama", tmp_path / "model")
    on_each(group := start(model, layout, dtype=torch.bfloat16), probes.make_moments)
    most = {}
    for probe, name in [(probes.save, "2"), (probes.load, "2"), (probes.save_format_1, "1")]:
        (tmp_path / name).mkdir(exist_ok=True)
        shares = on_each(group, probes.extra_memory, probe, tmp_path / name)
        print(layout, probe.__name__, *(f"{share:.2f}" for share in shares))
        most[probe] = max(shares)
    # Gathering shows that the measure works.
    assert max(most[probes.save], most[probes.load]) < 0.5 < 1 < most[probes.save_format_1]
