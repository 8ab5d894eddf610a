"""A folder means the same weights to every engine, on any number of ranks."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from rlvlm.algorithm.updates import add_advantages
from rlvlm.batch import by_episode
from rlvlm.models.spec import ModelSpec
from tests import folders
from tests.engines import MAX_TOKENS, made_up_rollout, training_setup
from tests.oracle import Oracle
from tests.rows import mixed_rows
from tests.runs import actor_role, start_groups

pytestmark = pytest.mark.slow
ROWS = mixed_rows("image")


@pytest.fixture
def start(pool, local):
    def started(ranks, path, *overrides):
        here = ranks == 1 and "actor=megatron" not in overrides
        role = actor_role(training_setup(path, *overrides), ranks)
        return start_groups(local if here else pool, role)[0]

    return started


def assert_means(group, meant, frozen=False):
    batch = made_up_rollout(ModelSpec(group.setup.model), ROWS)
    expected = Oracle(meant).all_log_probs(ROWS, by_episode(batch)).detach()
    torch.testing.assert_close(group.log_probs(batch, frozen), expected, rtol=0, atol=2e-5)
    return batch


@pytest.mark.parametrize(
    ("maker", "family"),
    [
        (folders.fp8, "qwen3_vl"),
        (folders.fp8, "qwen3_vl_moe"),
        (folders.stale_files, "qwen3_vl"),
        (folders.stale_index, "qwen3_vl"),
        (folders.pickled, "qwen3_vl"),
        (folders.tokenizer_template, "qwen2_5_vl"),
        (folders.uneven_adapter, "qwen3_vl"),
        (folders.adapter_with_whole_layers, "qwen3_vl"),
        (folders.adapter_with_old_names, "qwen2_5_vl"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_actor_has_the_weights_that_the_folder_means(start, tiny, tmp_path, maker, family):
    folder, meant = maker(tiny(family), tmp_path)
    for ranks, engine in [(1, "fsdp"), (2, "fsdp"), (2, "megatron")]:
        assert_means(start(ranks, folder, f"actor={engine}"), meant)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_adapter_is_continued_and_is_its_own_reference(start, tiny, tmp_path, ranks):
    folder, meant = folders.uneven_adapter(tiny("qwen3_vl"), tmp_path)
    options = "model.lora.rank=4", "model.freeze_vision=true"
    batch = assert_means(actor := start(ranks, folder, *options), meant)
    before = actor.log_probs(batch)
    actor.update(add_advantages(batch, actor.setup.algorithm, MAX_TOKENS), 1e-2)
    after = actor.log_probs(batch)
    assert (after - before).abs().mean() > 0.01
    assert_means(actor, meant, frozen=True)
    assert torch.equal(actor.log_probs(batch), after)

    actor.save_model(saved := tmp_path / "saved", adapter_only=True)
    by_peft = Oracle(tiny("qwen3_vl"))
    by_peft.model = PeftModel.from_pretrained(by_peft.model, saved)
    found = by_peft.all_log_probs(ROWS, by_episode(batch)).detach()
    torch.testing.assert_close(found, after, rtol=0, atol=2e-5)
    torch.testing.assert_close(start(1, saved).log_probs(batch), after, rtol=0, atol=2e-5)
    old, new = (load_file(path / "adapter_model.safetensors") for path in (folder, saved))
    assert all(torch.equal(old[name], new[name]) == ("visual" in name) for name in old)
