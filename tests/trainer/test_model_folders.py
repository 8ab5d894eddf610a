"""What `model.path` may be, and what is refused by name."""

import json
import shutil

import pytest
import torch
import transformers as tf
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file

import rlvlm
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from tests import folders
from tests.folders import SINGLE, copied, edit_json, edit_weights
from tests.rows import read_jsonl
from tests.runs import command, comparable, metrics, small_run, stop_before, text_run

Q_PROJ = "model.layers.0.self_attn.q_proj"


def refusal(folder, tmp_path, capsys, *overrides):
    run = [*small_run(folder, tmp_path, ""), "check.engines=false", *overrides]
    assert command("check", *run) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors", "mxfp4"])
def test_other_quantised_models_are_refused(tiny, tmp_path, capsys, method):
    folder = copied(tiny("llama"), tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    assert f"is quantised ({method})" in refusal(folder, tmp_path, capsys)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{Q_PROJ}.weight_scale_inv": torch.ones(1, 1)}, "no quantization_config"),
        ({f"{Q_PROJ}.weight_scale": torch.ones(1)}, "weight_scale, for which its config"),
        ({f"{Q_PROJ}.bias": torch.ones(128)}, "q_proj.bias, for which its config"),
        ({f"{Q_PROJ}.lora_A.default.weight": torch.ones(4, 64)}, "adapters inside"),
        ({f"{Q_PROJ}.weight": torch.ones(128, 64, dtype=torch.int8)}, "torch.int8"),
        ({f"{Q_PROJ}.weight": torch.ones(64, 128)}, "doesn't fit its config"),
        ({"lm_head.weight": torch.ones(320, 64)}, "tie_word_embeddings"),
    ],
)
def test_a_tensor_that_would_be_misread_or_dropped_is_named(tiny, tmp_path, capsys, tensors, cause):
    edit_weights(folder := copied(tiny("llama"), tmp_path / "model"), lambda own: own | tensors)
    assert cause in refusal(folder, tmp_path, capsys)


def test_missing_and_damaged_files_are_named(tiny, tmp_path, capsys):
    folder, _ = folders.fp8(tiny("llama"), tmp_path)
    edit_weights(folder, lambda own: {k: v for k, v in own.items() if "q_proj.weight_" not in k})
    assert "q_proj.weight_scale_inv" in refusal(folder, tmp_path, capsys)
    folder, _ = folders.stale_files(tiny("llama"), tmp_path)
    (shard := folder / "model-00001-of-00002.safetensors").write_bytes(shard.read_bytes()[:-9])
    assert f"damaged {shard.name}" in refusal(folder, tmp_path, capsys)
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(folder, tmp_path, capsys)


@pytest.mark.parametrize(
    ("config", "override", "cause"),
    [
        ({}, "model.lora.rank=8", "has rank 4, not model.lora.rank=8"),
        ({}, "model.lora.rank=4 model.lora.alpha=8", "has alpha 6"),
        ({}, "model.lora.rank=4 model.lora.targets=[q_proj]", "adapts q_proj, up_proj"),
        ({"use_dora": True}, "", "use_dora"),
        ({"init_lora_weights": "pissa"}, "", "pissa"),
        ({"a_future_option": 3}, "", "a_future_option"),
        ({"peft_type": "IA3"}, "", "IA3"),
        ({"base_model_name_or_path": "/gone/base"}, "", "The base model /gone/base"),
        ({"base_model_name_or_path": None}, "", "names no base_model_name_or_path"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused(
    tiny, tmp_path, capsys, config, override, cause
):
    folder, _ = folders.adapter(tiny("llama"), tmp_path)
    edit_json(folder / "adapter_config.json", **config)
    assert cause in refusal(folder, tmp_path, capsys, *override.split())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_on_a_tied_head_or_beside_a_whole_model_is_refused(tiny, tmp_path, capsys):
    folder, meant = folders.adapter(tiny("llama"), tmp_path, target_modules=["lm_head"])
    assert "tied" in refusal(folder, tmp_path, capsys)
    shutil.copytree(folder, meant, dirs_exist_ok=True)
    assert "both a whole model and an adapter" in refusal(meant, tmp_path, capsys)


@pytest.mark.parametrize("files", [(), ("tokenizer.json", "tokenizer_config.json")])
@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_an_adapters_own_template_is_used(tiny, tmp_path, family, files):
    folder, _ = folders.adapter(tiny(family), tmp_path)
    for name in files:
        shutil.copy(f"{tiny(family)}/{name}", folder)
    (folder / "chat_template.jinja").write_text("Mine: {{ messages[0].content + '' }}")
    assert command("check", *small_run(folder, tmp_path, ""), "check.engines=false") == 0
    assert read_jsonl(tmp_path / "run/rows.jsonl")[0]["prompt"] == "Mine: Name number 0."


def test_an_adapters_own_image_processor_is_used(tiny, tmp_path):
    folder, _ = folders.adapter(tiny("qwen3_vl"), tmp_path)
    small = {"shortest_edge": 256, "longest_edge": 256}
    tf.AutoImageProcessor.from_pretrained(tiny("qwen3_vl"), size=small).save_pretrained(folder)
    assert ModelSpec(ModelSettings(str(folder))).processor.image_processor.size.longest_edge == 256


def test_a_config_or_pickle_that_makes_no_sense_is_named(tiny, tmp_path, capsys):
    folder, _ = folders.pickled(tiny("qwen3"), tmp_path)
    torch.save({"state_dict": {}}, folder / "pytorch_model.bin")
    assert "more than named tensors" in refusal(folder, tmp_path, capsys)
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert "layer_types" in refusal(folder, tmp_path, capsys)


@pytest.mark.slow
def test_a_models_own_code_is_saved_with_it(tiny, tmp_path, local, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = copied(tiny("qwen3"), tmp_path / "own")
    (folder / "conf.py").write_text(
        "import transformers\nclass C(transformers.Qwen3Config):\n    model_type = 'mine'"
    )
    (folder / "mod.py").write_text(
        "import transformers\nfrom .conf import C\n"
        "class M(transformers.Qwen3ForCausalLM):\n    config_class = C"
    )
    classes = {"AutoConfig": "conf.C", "AutoModelForCausalLM": "mod.M"}
    edit_json(folder / "config.json", model_type="mine", auto_map=classes)
    run = rlvlm.train(
        [*text_run(tiny, tmp_path), f"model.path={folder}", "model.trust_remote_code=true"]
    )
    assert command("eval", f"run={run}", f"data.val={tmp_path}/rows.jsonl") == 0


@pytest.mark.slow
def test_a_resume_outlives_a_stale_file_and_notices_an_edited_template(
    tiny, tmp_path, local, capsys
):
    folder, _ = folders.stale_files(tiny("llama"), tmp_path)
    stop_before(
        2, run := [*text_run(tiny, tmp_path), f"model.path={folder}", "trainer.save_every=1"]
    )
    (folder / SINGLE).unlink()
    (folder / "chat_template.jinja").write_text("${x}{{ messages[0].content }}")
    trained = rlvlm.train([*run, f"model.chat_template={folder}/chat_template.jinja"])
    assert "the code of the chat template" in capsys.readouterr().out
    assert command("export", trained, tmp_path / "exported") == 0
    assert (tmp_path / "exported/chat_template.jinja").read_text().startswith("${x}")


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_a_run_from_an_adapter_resumes_and_exports(tiny, tmp_path, local, rank):
    folder, _ = folders.adapter(tiny("llama"), tmp_path)
    run = [*small_run(folder, tmp_path, ""), f"model.lora.rank={rank}", "trainer.save_every=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    stop_before(2, run)
    assert comparable(metrics(rlvlm.train(run))) == comparable(metrics(unbroken))
    assert metrics(unbroken)[0]["kl"] < 1e-9 < metrics(unbroken)[1]["kl"]
    assert command("export", unbroken, tmp_path / "exported") == 0
    models = (load_file(path / SINGLE) for path in (tmp_path / "exported", unbroken / "model"))
    torch.testing.assert_close(*models, rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_from_fp8_saves_a_plain_model(tiny, tmp_path, local):
    folder, meant = folders.fp8(tiny("llama"), tmp_path)
    saved = rlvlm.train([*small_run(folder, tmp_path, ""), "actor.lr=0"]) / "model"
    assert "quantization_config" not in json.loads((saved / "config.json").read_text())
    torch.testing.assert_close(load_file(saved / SINGLE), load_file(meant / SINGLE))


@pytest.mark.slow
def test_a_hub_model_resumes_at_the_commit_that_it_started_from(
    tiny, tmp_path, local, monkeypatch, capsys
):
    """The Hub is offline in the tests, so its cache says what `main` is."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, first, second = tmp_path / "hub/models--org--name", "a" * 40, "b" * 40
    copied(tiny("llama"), repository / "snapshots" / first)
    edit_weights(copied(tiny("llama"), repository / "snapshots" / second), folders.scrambled)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    run = [*text_run(tiny, tmp_path), "model.path=org/name", "model.lora.rank=4"]
    run += ["trainer.save_every=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    stop_before(2, run)
    (repository / "refs/main").write_text(second)
    resumed = rlvlm.train(run)
    assert comparable(metrics(resumed)) == comparable(metrics(unbroken))
    assert yaml.safe_load((resumed / "config.yaml").read_text())["model"]["revision"] == first
    assert command("export", resumed, tmp_path / "exported") == 0
    models = (load_file(path / SINGLE) for path in (tmp_path / "exported", unbroken / "model"))
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert command("train", *run, "trainer.steps=3", "model.revision=main") == 2
    assert f"model.revision was {first} and is now {second}" in capsys.readouterr().err
