"""Experts that get no token: their ranks must still join every collective."""

import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.conftest import extra
from tests.engines import RecordingFsdp
from tests.ranks import test_fsdp, test_megatron
from tests.rows import image_row, text_row

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
start_fsdp, start_megatron = test_fsdp.start, test_megatron.start
TEXTS = [text_row(), text_row() | {"prompt": "Count to three."}]
# Of four experts, each token takes two. With two expert ranks, each of these is one rank's all.
FIRST, LAST = [0, 1], [2, 3]


def never_choosing(idle, source, folder):
    """A model whose text tokens all keep a 1 in their first feature, which those experts shun."""
    model = AutoModelForImageTextToText.from_pretrained(source)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 1
        for layer in model.get_decoder().layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.experts.down_proj[:, 0] = 0
            layer.mlp.gate.weight[idle, 0] = -20
    model.save_pretrained(shutil.copytree(source, folder))
    return str(folder)


def experts_without_gradient(group):
    gradients = group.call(RecordingFsdp.gradients)[0]
    stacked = [value for name, value in gradients.items() if ".experts." in name]
    return [expert for expert in range(4) if not any(value[expert].any() for value in stacked)]


@pytest.mark.parametrize(
    ("layout", "recompute", "idle"),
    [
        *[extra("EP", False, LAST), ("TPxEPxDP", True, LAST)],
        *[extra("EP", True, LAST), extra("TPxEPxDP", False, LAST), extra("EP", True, FIRST)],
        *[extra("EPxDP", True, LAST), extra("EPxPP", True, LAST), extra("EP4", True, LAST)],
    ],
)
def test_megatron_equals_fsdp_when_a_rank_gets_no_token(
    start_megatron, tiny, tmp_path, monkeypatch, layout, recompute, idle
):
    monkeypatch.setitem(test_megatron.LAYOUTS, "EPxDP", (4, [test_megatron.EP], 1))
    monkeypatch.setitem(
        test_megatron.LAYOUTS, "EPxPP", (4, [test_megatron.EP, test_megatron.PP], 1)
    )
    monkeypatch.setitem(test_megatron.LAYOUTS, "EP4", (4, ["actor.expert_parallel=4"], 1))
    path, groups = never_choosing(idle, tiny("qwen3_vl_moe"), tmp_path / "model"), []

    def start(*arguments):
        groups.append(start_megatron(*arguments))
        return groups[0]

    option = f"actor.gradient_checkpointing={recompute}"
    test_megatron.assert_equals_fsdp(start, path, layout, option, rows=TEXTS)
    assert experts_without_gradient(groups[0]) == idle


@pytest.mark.extra
@pytest.mark.parametrize("recompute", [True, False])
def test_two_fsdp_ranks_equal_a_plain_loop_when_experts_get_no_token(
    start_fsdp, tiny, tmp_path, recompute
):
    path = never_choosing(LAST, tiny("qwen3_vl_moe"), tmp_path / "model")
    # An image's tokens reach every expert, so in the second case only one rank leaves some out.
    for rows, idle in [(TEXTS, LAST), ([text_row(), image_row()], [])]:
        group = start_fsdp(2, path, f"actor.gradient_checkpointing={recompute}")
        test_fsdp.assert_equals_oracle(group, path, rows, (3, 1))
        assert experts_without_gradient(group) == idle
