"""The patches in `compat` that no test of a feature would miss."""

import sys

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

from rlvlm.compat import torch as compat_torch
from rlvlm.models.files import WeightFiles
from rlvlm.models.saving.export import exported_weights
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.trainer.commands import train
from rlvlm.trainer.inputs.composition import compose
from tests.engines import prompt_groups
from tests.processes import shell
from tests.rows import image_row
from tests.runs import command


def test_settings_compose_inside_a_callers_own_hydra(tmp_path):
    (tmp_path / "theirs.yaml").write_text("size: 3")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose(["recipe=quickstart", "rollout.n=5"]).rollout.n == 5
        assert hydra.compose("theirs").size == 3
    assert not GlobalHydra.instance().is_initialized()


def test_a_setting_can_name_its_job_in_a_sweep(monkeypatch):
    folders = []
    monkeypatch.setattr(train, "run", lambda settings: folders.append(settings.trainer.output_dir))
    sweep = ["trainer.seed=3,4", "trainer.output_dir=job_${hydra:job.num}"]
    assert command("train", "--multirun", "recipe=quickstart", *sweep) == 0
    assert folders == ["job_0", "job_1"]


def test_a_clip_tower_is_exported_under_the_hubs_names(tiny):
    spec = ModelSpec(ModelSettings(tiny("llava")))
    name = "model.vision_tower.embeddings.class_embedding"
    exported = exported_weights(spec, name, torch.zeros(spec.skeleton.get_parameter(name).shape))
    assert list(exported) == ["vision_tower.vision_model.embeddings.class_embedding"]


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_a_siglip_towers_layers_get_tokens_that_need_no_copy(tiny, family):
    model = WeightFiles(spec := ModelSpec(ModelSettings(tiny(family))), None).load_model(
        torch.float
    )
    (embeddings,) = (own for own in model.modules() if hasattr(own, "patch_embedding"))
    found, media = [], prompt_groups(spec, [image_row()])[0].prompt.media
    embeddings.register_forward_hook(lambda _, args, tokens: found.append(tokens.is_contiguous()))
    model.get_image_features(media["pixel_values"])
    assert found == [True]


@pytest.mark.slow
def test_the_first_jagged_tensor_prints_nothing():
    code = "import torch; from rlvlm.compat.torch import jagged\n"
    code += "jagged(torch.ones(3), torch.tensor([1, 2]))"
    assert shell(sys.executable, "-c", code).stderr == ""


@pytest.mark.parametrize("blackwell", [False, True])
def test_an_idle_expert_gets_no_gradient_from_a_kernel_that_leaves_garbage(
    tiny, monkeypatch, blackwell
):
    model = WeightFiles(ModelSpec(ModelSettings(tiny("qwen3_vl_moe"))), None).load_model(
        torch.float32
    )
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name]
    multiply = torch.nn.functional.grouped_mm

    def with_garbage(tokens, weights, offs):
        is_idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        weights = weights.view_as(weights)
        weights.register_hook(lambda found: found.masked_fill(is_idle[:, None, None], torch.nan))
        return multiply(tokens, weights, offs=offs)

    def gradients():
        return torch.autograd.grad(model(input_ids=torch.tensor([[97]])).logits.sum(), experts)

    expected = gradients()
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", with_garbage)
    monkeypatch.setattr(compat_torch, "_is_on_blackwell", lambda tensor: blackwell)
    assert all(map(torch.equal, gradients(), expected)) == blackwell


def test_that_guard_compiles_whole_and_keeps_a_gradients_layout(monkeypatch):
    monkeypatch.setattr(compat_torch, "_is_on_blackwell", lambda tensor: True)
    guard = torch.compile(
        compat_torch.with_zeros_for_idle_experts, backend="aot_eager", fullgraph=True
    )
    weights, ends = torch.ones(3, 2, 4, requires_grad=True), torch.tensor([2, 2, 5])
    for function in (compat_torch.with_zeros_for_idle_experts, guard):
        (found,) = torch.autograd.grad(function(weights.mT, ends), weights, weights.detach().mT)
        assert found.sum((1, 2)).tolist() == [8, 0, 8] and found.is_contiguous()
