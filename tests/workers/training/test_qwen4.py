"""What is particular to Qwen4: its indexer on sequences of many tiles, and its n-grams."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlvlm.batch import by_episode, collate
from rlvlm.compat.torch import top_of_leading
from rlvlm.episode import Episode, Segment
from rlvlm.models.files import WeightFiles
from rlvlm.models.forward.made_up import random_batch, random_prompt
from rlvlm.models.forward.sharing import indexed
from rlvlm.models.saving.export import write_description
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings, Sampling
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.engines import (
    RecordingFsdp,
    generate,
    made_up_rollout,
    prompt_groups,
    ready_to_update,
    rollout_setup,
    training_setup,
)
from tests.folders import SINGLE, copied, edit_json, edit_weights
from tests.oracle import Oracle, relative_error


class Watch(TorchDispatchMode):
    """Counts the operators, and finds the largest tensor that they make."""

    calls = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [t.untyped_storage().nbytes() for t in tree_leaves(result) if torch.is_tensor(t)]
        self.calls, self.largest = self.calls + 1, max([self.largest, *sizes])
        return result


def rows_of(tokens):
    letters = torch.randint(97, 123, (tokens,), generator=torch.Generator().manual_seed(0))
    return [{"prompt": bytes(letters.tolist()).decode()}]


def test_ties_are_broken_as_by_a_topk_of_each_row_alone():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(200, 400, generator=generator).round().relu()
    counts = torch.randint(6, 400, (200,), generator=generator)
    expected = [row[:count].topk(5).indices for row, count in zip(scores, counts, strict=True)]
    assert torch.equal(top_of_leading(scores, counts, 5).sort()[0], torch.stack(expected).sort()[0])


@pytest.mark.parametrize("tile", [1, 7, 32])
def test_any_tiles_give_the_gradients_of_plain_transformers(tiny, one_rank, monkeypatch, tile):
    monkeypatch.setattr(indexed, "TILE", tile)
    setup = training_setup(path := tiny("qwen4_exp_text"), "algorithm.rollout_correction=none")
    engine, rows = RecordingFsdp(setup), rows_of(41) + rows_of(2)
    batch = ready_to_update(made_up_rollout(engine.spec, rows, (9, 1, 20)), setup.algorithm)
    given = by_episode(batch), batch["rewards"], batch["ref_log_probs"].values()
    engine.update(batch, lr=0)
    assert relative_error(engine.gradients(), Oracle(path).grpo(rows, *given, 0.04, 1.0)[1]) < 1e-5


@pytest.mark.parametrize("role", ["actor", "plain actor", "rollout"])
def test_no_tensor_is_square_and_no_loop_is_over_the_queries(tiny, one_rank, role):
    path, tokens = tiny("qwen4_exp_text"), 6000
    if role == "rollout":
        engine = TransformersEngine(rollout_setup(path))
        groups = prompt_groups(engine.spec, rows_of(1))
        groups[0].prompt = random_prompt(engine.spec, tokens, 0, None)
        with Watch() as watch:
            generate(engine, groups, Sampling(2, 1.0, max_tokens=2))
    else:
        engine = RecordingFsdp(training_setup(path, f"actor.share_prefix={role == 'actor'}"))
        batch = random_batch(engine.spec, [(random_prompt(engine.spec, tokens, 0, None), [3])])
        with Watch() as watch:
            engine.log_probs(batch)
    # transformers' mask has a byte for each pair, and its loop about 40 operators for each query.
    assert watch.largest < tokens**2 and watch.calls < 8 * tokens


def test_an_end_of_text_ends_the_ngrams_of_the_tokens_after_it(tiny, one_rank):
    engine = RecordingFsdp(training_setup(path := tiny("qwen4_exp_text")))
    batch = made_up_rollout(engine.spec, rows := rows_of(9), (8, 8))
    group = prompt_groups(engine.spec, rows)[0]
    end, turns = engine.spec.config.eos_token_id, [ids.clone() for ids in by_episode(batch)[0]]
    turns[0][0] = turns[1][1] = turns[1][4] = end
    group.episodes = [Episode([Segment(ids.numpy(), sampled=True)]) for ids in turns]
    expected = Oracle(path).all_log_probs(rows, [turns], 1.0)
    torch.testing.assert_close(engine.log_probs(collate([group])), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("stated", [256, [256, 258]])
def test_a_saved_config_keeps_the_one_id_at_which_ngrams_end(tiny, tmp_path, stated):
    folder = copied(tiny("qwen4_exp_text"), tmp_path / "start")
    edit_json(folder / "config.json", eos_token_id=stated)
    (saved := tmp_path / "saved").mkdir()
    write_description(ModelSpec(ModelSettings(str(folder))), torch.float32, saved)
    assert json.loads((saved / "config.json").read_text())["eos_token_id"] == 256


def test_a_saved_config_states_the_output_gate_that_vllm_has_no_default_for(tiny, tmp_path):
    folder = copied(tiny("qwen4_exp_text"), tmp_path / "start")
    edit_json(folder / "config.json", output_gate_type=None)
    (saved := tmp_path / "saved").mkdir()
    write_description(ModelSpec(ModelSettings(str(folder))), torch.float32, saved)
    assert json.loads((saved / "config.json").read_text())["output_gate_type"] == "silu"


def test_a_table_in_fp8_is_read_with_its_one_scale(tiny, tmp_path):
    folder = copied(tiny("qwen4_exp_text"), tmp_path / "fp8")
    name, stored = "model.layers.0.ple.ple_embedding.ngram_embedding.", load_file(folder / SINGLE)
    parts = [f"{name}shard_{number}.weight" for number in range(5)]
    stored |= {part: (stored[part] / 0.003).to(torch.float8_e4m3fn) for part in parts}
    edit_weights(folder, lambda _: stored | {f"{name}weight_scale": torch.tensor([0.003])})
    edit_json(folder / "config.json", ple_embedding_dtype="float8_e4m3fn")
    files = WeightFiles(spec := ModelSpec(ModelSettings(str(folder))), None)
    expected = torch.cat([stored[part].float() for part in parts]) * 0.003
    files.read_rows(f"{name}weight", 100, found := torch.empty(300, expected.shape[1]))
    torch.testing.assert_close(found, expected[100:400])
    torch.testing.assert_close(
        files.load_model(torch.float32).get_parameter(f"{name}weight").data, expected
    )
    write_description(spec, torch.float32, saved := tmp_path / "saved")
    assert "ple_embedding_dtype" not in (saved / "config.json").read_text()
