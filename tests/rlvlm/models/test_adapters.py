import json
import shutil
from importlib import resources
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from rlvlm.errors import UserError
from rlvlm.models.adapters import ADAPTERS, adapter_for
from rlvlm.models.files import WeightFiles
from rlvlm.models.forward.layouts import model_positions
from rlvlm.models.forward.made_up import ConfigSpec, random_prompt
from rlvlm.models.saving.export import write_model
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import blocks
from rlvlm.settings import ModelSettings
from rlvlm.weights import Weight
from rlvlm.workers.rollout.vllm_engine import needs_older_runner
from tests.engines import prompt_groups
from tests.oracle import Oracle
from tests.rows import image_row, images_row, video_row
from tests.tiny import internvl, smolvlm

EXPERTS = "model.language_model.layers.1.mlp.experts"


def loaded(path, spec_class=ModelSpec, **options):
    spec = spec_class(ModelSettings(str(path), **options))
    return spec, WeightFiles(spec, None).load_model(torch.float32)


def logits_of(model, prompt):
    ids, positions = torch.tensor(prompt.ids)[None], torch.tensor(prompt.positions)[None]
    return model(input_ids=ids, position_ids=model_positions(positions), **prompt.media).logits


@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_a_grid_of_27_patches_reads_the_same_positions_in_bf16(family):
    config, processor = smolvlm(family)
    config.vision_config.image_size = 27 * 8
    read = []
    for dtype in (torch.float32, torch.bfloat16):
        model = tf.AutoModelForImageTextToText.from_config(config).to(dtype)
        ADAPTERS[family](config, processor).correct(model)
        tower = model.model.vision_model
        tower.embeddings.position_embedding.register_forward_pre_hook(
            lambda _, a: read.append(a[0])
        )
        tower(torch.ones(1, 3, 27 * 8, 27 * 8, dtype=dtype))
    assert torch.equal(*read)


@pytest.mark.parametrize("family", ["gemma4", "internvl", "glm4v", "mistral3"])
def test_made_up_images_fill_their_tokens_and_give_the_tower_its_real_work(tiny, family):
    (spec, model), seen = loaded(tiny(family), ConfigSpec), []
    prompt = random_prompt(spec, 300, 280, torch.float32)
    layer = next(block for block in blocks(model) if "Embedder" not in type(block).__name__)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    assert logits_of(model, prompt).isfinite().all()
    tokens = int((prompt.ids == spec.config.image_token_id).sum())
    assert 220 <= tokens <= 280
    # The rest is a class token, or Gemma 4's padding.
    assert 1 <= seen[0] / (tokens * spec.adapter.patches_per_token) < 1.1


def test_glm_takes_images_around_a_video(tiny):
    """transformers can't, so the oracle puts the tower's features in their places itself."""
    (spec, model), oracle = loaded(tiny("glm4v")), Oracle(tiny("glm4v"))
    row = images_row() | video_row() | {"prompt": "Is <image> in <video>, or <image>?"}
    given, stock = oracle.encode(row), oracle.model.model
    ids, types = given["input_ids"], given["mm_token_type_ids"]
    grids = given["image_grid_thw"], given["video_grid_thw"]
    images = stock.get_image_features(given["pixel_values"], grids[0])
    video = stock.get_video_features(given["pixel_values_videos"], grids[1])
    embedded = stock.get_input_embeddings()(ids)
    embedded[types == 1], embedded[types == 2] = (
        torch.cat(own.pooler_output) for own in (images, video)
    )
    positions = stock.get_rope_index(ids, types, *grids)[0]
    expected = oracle.model(inputs_embeds=embedded, position_ids=positions).logits
    torch.testing.assert_close(logits_of(model, prompt_groups(spec, [row])[0].prompt), expected)


def test_pixtral_builds_no_mask_over_the_whole_batch(tiny):
    (spec, model), masks = loaded(tiny("mistral3")), []
    blocks(model)[0].register_forward_pre_hook(lambda _, args: masks.append(args[1]))
    logits_of(model, prompt_groups(spec, [images_row()])[0].prompt)
    assert masks == [None]


def test_mistral_takes_an_image_of_one_token(tiny):
    (spec, model), oracle = loaded(tiny("mistral3")), Oracle(tiny("mistral3"))
    row = image_row(size=(16, 16))
    twice = {name: torch.cat([value] * 2) for name, value in oracle.encode(row).items()}
    found = logits_of(model, prompt_groups(spec, [row])[0].prompt)
    torch.testing.assert_close(found, oracle.model(**twice).logits[:1])


def test_an_internvl_frame_has_the_size_of_a_tile(tiny, tmp_path):
    processor = tf.AutoProcessor.from_pretrained(tiny("internvl"))
    processor.video_processor = tf.InternVLVideoProcessor()
    processor.save_pretrained(shutil.copytree(tiny("internvl"), tmp_path / "model"))
    (group,) = prompt_groups(ModelSpec(ModelSettings(f"{tmp_path}/model")), [video_row()])
    assert group.prompt.media["pixel_values"].shape == (4, 3, 32, 32)


def test_a_tower_on_another_language_model_is_untested():
    config, processor = internvl("internvl")
    assert adapter_for(config, processor).tested
    config.text_config = tf.GptOssConfig()
    assert not adapter_for(config, processor).tested


@pytest.mark.parametrize("family", ["mistral", "mistral3"])
def test_mistrals_own_tokenizer_file_is_left_unread(tiny, tmp_path, family):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    shutil.copy(
        resources.files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json"
    )
    found, expected = (ModelSpec(ModelSettings(str(path))) for path in (folder, tiny(family)))
    assert found.tokenizer.get_vocab() == expected.tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("family", "options", "media", "device", "cause"),
    [
        ("gemma2", {}, {}, "cuda", None),
        ("gemma2-untied", {}, {}, "cuda", "a head of its own"),
        ("gemma4", {}, {"video": 1}, "cpu", "both directions"),
        ("gemma4", {}, {}, "cpu", None),
        ("gemma4", {"max_soft_tokens": 140}, {"image": 2}, "cuda", None),
        ("gemma4", {"max_soft_tokens": 140}, {"video": 1}, "cuda", "max_soft_tokens is 140"),
        ("glm4v", {}, {"image": 2, "video": 1}, "cuda", None),
        ("glm4v", {}, {"video": 2}, "cuda", "only one video"),
    ],
)
def test_what_vllm_cannot_run_is_named(tiny, family, options, media, device, cause):
    spec = ModelSpec(ModelSettings(tiny(family), processor=options))
    found = spec.adapter.vllm_obstacle(media, device, torch.bfloat16)
    assert cause in found if cause else found is None


@pytest.mark.parametrize(
    ("family", "budget", "older"),
    [("gemma4", 560, False), ("gemma4", 1120, True), ("gemma4-causal", 1120, False)],
)
def test_a_two_way_image_past_the_window_takes_vllms_older_runner(tiny, family, budget, older):
    spec = ModelSpec(ModelSettings(tiny(family), processor={"max_soft_tokens": budget}))
    spec.config.text_config.sliding_window = 1024
    assert needs_older_runner(spec) == older


def export(path, folder):
    spec, model = loaded(path)
    state = model.state_dict(keep_vars=True)
    names = {id(tensor): name for name, tensor in reversed(state.items())}.values()
    write_model(spec, [Weight((n,), state[n].detach()) for n in names], torch.float32, folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "family", ["gemma2", "gemma4", "gemma4_small", "internvl", "glm4v", "mistral3_mini"]
)
def test_an_export_has_the_files_own_names_and_loads_again(tiny, tmp_path, family):
    stored = load_file(Path(tiny(family), "model.safetensors"))
    torch.testing.assert_close(export(tiny(family), tmp_path), stored, rtol=0, atol=0)
    row = image_row() if family != "gemma2" else {"prompt": "Go on."}
    found, expected = (Oracle(p).log_probs(row, torch.arange(3)) for p in (tmp_path, tiny(family)))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("name", ["mistral3", "mistral3-tied", "internvl_qwen2", "internvl-tied"])
def test_where_a_config_does_not_state_the_tying_a_stored_head_stays_apart(tiny, tmp_path, name):
    """As in folders that transformers 4 saved. The outer default ties, and the text's doesn't."""
    file = shutil.copytree(tiny(name), tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    tied = config.pop("tie_word_embeddings")
    del config["text_config"]["tie_word_embeddings"]
    file.write_text(json.dumps(config))
    stored = load_file(file.parent / "model.safetensors")
    torch.testing.assert_close(export(file.parent, tmp_path / "saved"), stored, rtol=0, atol=0)
    assert json.loads((tmp_path / "saved/config.json").read_text())["tie_word_embeddings"] == tied
    index = {"weight_map": dict.fromkeys(stored, "absent.safetensors")}
    (file.parent / "model.safetensors").unlink()
    (file.parent / "model.safetensors.index.json").write_text(json.dumps(index))
    assert ModelSpec(ModelSettings(str(file.parent))).config.tie_word_embeddings == tied


def test_experts_load_apart_or_fused_and_are_exported_fused(tiny, tmp_path):
    apart, expected = tiny("qwen3_5_moe"), Oracle(tiny("qwen3_5_moe")).model.state_dict()
    assert f"{EXPERTS}.3.up_proj.weight" in load_file(Path(apart, "model.safetensors"))
    torch.testing.assert_close(export(apart, tmp_path), expected, rtol=0, atol=0)
    torch.testing.assert_close(Oracle(tmp_path).model.state_dict(), expected, rtol=0, atol=0)
    for path in (apart, tmp_path):
        files = WeightFiles(ModelSpec(ModelSettings(str(path))), None)
        assert files.complete()
        for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
            assert torch.equal(files.read(name), expected[name])
            assert torch.equal(files.read(name, expert=2), expected[name][2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.T.contiguous(), "doesn't fit"),
        (lambda w: w.char(), "quantised"),
        (None, "lacks"),
    ],
)
def test_a_bad_or_missing_expert_is_refused(tiny, tmp_path, change, cause):
    file = shutil.copytree(tiny("qwen3_5_moe"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(Path(tiny("qwen3_5_moe"), file.name))
    weight = tensors.pop(key := f"{EXPERTS}.3.up_proj.weight")
    save_file(tensors | ({key: change(weight)} if change else {}), file)
    with pytest.raises(UserError, match=cause):
        WeightFiles(ModelSpec(ModelSettings(str(file.parent))), None).read(
            f"{EXPERTS}.gate_up_proj"
        )


def test_the_tokens_that_vllm_suppresses_for_gemma_4_are_banned(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "model")
    tf.GenerationConfig(suppress_tokens=[5, 7]).save_pretrained(folder)
    found, usual = (ModelSpec(ModelSettings(str(p))).banned_ids for p in (folder, tiny("gemma4")))
    assert found == [5, 7, *usual]
