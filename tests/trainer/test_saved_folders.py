"""What could load and stop the starting folder can load and stop what a run saves.

Only one transformers is installed. So the start is written in the layout of transformers 4, and
the saved files must equal it, apart from what the run changed.
"""

import shutil
from importlib import resources

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import rlvlm
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from tests.conftest import cases, extra
from tests.families import FAMILIES
from tests.folders import SINGLE, edit_json, edit_weights, in_old_layout, read_json, with_ends
from tests.oracle import Oracle
from tests.rows import image_row, mixed_rows, video_row
from tests.runs import before_step, command, small_run
from tests.tiny import template, tokenizer

END_OF_TEXT, END_OF_TURN, START_OF_TURN = "<|endoftext|>", "<|im_end|>", "<|im_start|>"
#: What a config may gain, so that every version of transformers and vLLM builds the same model.
ADDED = {"tie_word_embeddings", "llama_4_scaling", "default_output_length"}


def one_step(start, tmp_path, media=""):
    own = ["trainer.steps=1", "algorithm.kl_coef=0", "actor.lr=0", "rollout.max_tokens=2"]
    return [*small_run(start, tmp_path, media), *own]


def stops_at(folder):
    """Which of the three tokens end `generate()`."""
    oracle, found = Oracle(folder), set()
    inputs = oracle.encode({"prompt": "Go on."})
    for token in (END_OF_TEXT, END_OF_TURN, START_OF_TURN):
        forced = tf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids([token])
        ids = oracle.model.generate(
            **inputs, max_new_tokens=2, prefix_allowed_tokens_fn=lambda *_, only=forced: only
        )
        if ids.shape[1] == inputs["input_ids"].shape[1] + 1:
            found.add(token)
    return found


def without_additions(config):
    kept = {key: value for key, value in config.items() if key not in ADDED}
    return {k: without_additions(v) if isinstance(v, dict) else v for k, v in kept.items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", cases(FAMILIES, "qwen2_5_vl"))
def test_a_saved_model_has_the_starts_own_files_and_stops(tiny, tmp_path, local, family):
    start = in_old_layout(with_ends(tiny(family), tmp_path / "start", END_OF_TURN, END_OF_TEXT))
    saved = rlvlm.train(one_step(start, tmp_path, FAMILIES[family])) / "model"
    configs = [without_additions(read_json(folder / "config.json")) for folder in (saved, start)]
    assert configs[0] == configs[1]
    for file in start.glob("*.json"):
        if file.name not in ("config.json", "generation_config.json"):
            assert (saved / file.name).read_bytes() == file.read_bytes(), file.name
    assert stops_at(start) == {END_OF_TEXT} and stops_at(saved) == {END_OF_TEXT, END_OF_TURN}
    row, completion = mixed_rows(FAMILIES[family])[-1], torch.arange(3)
    assert torch.equal(*(Oracle(folder).log_probs(row, completion) for folder in (saved, start)))


@pytest.mark.slow
def test_each_saved_folder_has_the_runs_ends_options_and_template(
    tiny, tmp_path, local, monkeypatch
):
    """No file names the template's end. The start is edited while the run goes on."""
    start = in_old_layout(with_ends(tiny("qwen2_vl"), tmp_path / "start", END_OF_TEXT, None))
    chat = "Mine. " + read_json(start / "chat_template.json")["chat_template"]
    (tmp_path / "chat.jinja").write_text(chat)
    run = one_step(start, tmp_path, "image") + [f"model.chat_template={tmp_path}/chat.jinja"]
    run += ["model.processor.max_pixels=512", f"rollout.stop=['{START_OF_TURN}','two tokens']"]
    run += ["model.lora.rank=2", "trainer.save_every=1", "trainer.best=val/reward"]
    before_step(monkeypatch, 1, lambda: edit_json(start / "tokenizer_config.json", edited=True))
    folder = rlvlm.train([*run, f"data.val={tmp_path}/rows.jsonl"])
    assert "edited" not in read_json(folder / "model/tokenizer_config.json")
    assert command("export", folder, folder / "exported") == 0

    assert stops_at(folder / "model") == {END_OF_TEXT, END_OF_TURN, START_OF_TURN}
    for saved in (folder / name for name in ("model", "best", "adapter", "exported")):
        generation = read_json(saved / "generation_config.json")
        assert generation == read_json(folder / "model/generation_config.json")
        for name in ("chat_template.json", "tokenizer_config.json"):
            assert read_json(saved / name)["chat_template"] == chat
        # transformers 4 prefers this key to `size`.
        assert read_json(saved / "preprocessor_config.json")["max_pixels"] == 512
        # For the next run, a stop string is text again.
        spec = ModelSpec(ModelSettings(str(saved)))
        assert spec.tokenizer.convert_ids_to_tokens(spec.end_ids) == [END_OF_TEXT, END_OF_TURN]
    oracle = Oracle(folder / "model")
    assert oracle.text(image_row()).startswith("Mine. ")
    assert oracle.encode(image_row(size=(64, 32)))["image_grid_thw"].tolist() == [[1, 2, 4]]
    assert oracle.encode(video_row())["video_grid_thw"].tolist() == [[2, 2, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", extra("megatron")])
def test_config_json_gains_the_end_of_turn_and_the_dtype(tiny, tmp_path, request, engine):
    request.getfixturevalue("local" if engine == "fsdp" else "pooled")
    start = in_old_layout(with_ends(tiny("llama"), tmp_path / "start", END_OF_TEXT, END_OF_TEXT))
    ends = tf.AutoTokenizer.from_pretrained(start).convert_tokens_to_ids([END_OF_TEXT, END_OF_TURN])
    edit_json(start / "config.json", eos_token_id=ends[0], torch_dtype="float16")
    saved = rlvlm.train([*one_step(start, tmp_path), f"actor={engine}"]) / "model"
    changes = {"eos_token_id": ends, "torch_dtype": "float32"}
    assert read_json(saved / "config.json") == read_json(start / "config.json") | changes
    assert read_json(saved / "generation_config.json")["eos_token_id"] == ends


@pytest.mark.slow
@pytest.mark.extra
def test_a_draft_head_that_only_vllm_reads_is_kept(tiny, tmp_path, local):
    start = shutil.copytree(tiny("qwen3_5"), tmp_path / "start")
    edit_weights(start, lambda own: own | {"mtp.fc.weight": torch.randn(64, 128)})
    saved = rlvlm.train(one_step(start, tmp_path)) / "model"
    torch.testing.assert_close(load_file(saved / SINGLE), load_file(start / SINGLE))


@pytest.mark.parametrize(
    ("name", "marks", "end"),
    [
        ("qwen2_5_base", [], END_OF_TURN),
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
        ("llama3_1", ["<|start_header_id|>", "<|eot_id|>"], "<|eot_id|>"),
        ("smolvlm", ["<end_of_utterance>"], "<end_of_utterance>"),
        ("phi3", ["<|user|>", "<|end|>"], "<|end|>"),
        ("glm4moe", ["<|user|>", "<|assistant|>"], "<|user|>"),
        ("gptoss", ["<|end|>", "<|return|>"], "<|return|>"),  # The first also ends its reasoning.
        ("gemma3", [], None),  # Its marks are plain text to this tokenizer.
    ],
)
def test_a_run_stops_at_its_templates_end_of_turn(tiny, tmp_path, name, marks, end):
    start = with_ends(tiny("llama"), tmp_path / "start", END_OF_TEXT, END_OF_TEXT)
    tokens = tokenizer(marks)
    tokens.bos_token, tokens.chat_template = START_OF_TURN, template()
    tokens.save_pretrained(start)
    chat = (resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
    spec = ModelSpec(ModelSettings(str(start), chat_template=chat))
    assert set(tokens.convert_ids_to_tokens(spec.end_ids)) == {END_OF_TEXT, end} - {None}
