"""Model folders as users have them. Each maker gives one, and the plain one that it means."""

import json
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from tests.oracle import Oracle

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def copied(source, folder):
    return Path(shutil.copytree(source, folder))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change, name=SINGLE):
    save_file(change(load_file(folder / name)), folder / name, metadata={"format": "pt"})


def scrambled(tensors):
    return {name: tensor.flip(0) for name, tensor in tensors.items()}


def fp8(source, root, block=(24, 16)):
    """The blocks divide few of the weights, so that the last ones are partial."""
    folder, meant = copied(source, root / "fp8"), copied(source, root / "meant")
    stored, plain = load_file(folder / SINGLE), load_file(folder / SINGLE)
    for name in [name for name in stored if name.endswith(("_proj.weight", "_proj"))]:
        weight = plain[name] = stored[name].clone()
        rows, columns = (range(0, n, b) for n, b in zip(weight.shape[-2:], block, strict=True))
        scales, scaled = torch.ones(*weight.shape[:-2], len(rows), len(columns)), weight.clone()
        for i, row in enumerate(rows):
            for j, column in enumerate(columns):
                at = (..., slice(row, row + block[0]), slice(column, column + block[1]))
                scale = weight[at].abs().amax((-2, -1), keepdim=True) / 448
                scaled[at] = (weight[at] / scale).to(torch.float8_e4m3fn).float()
                scales[..., i, j], weight[at] = scale[..., 0, 0], scaled[at] * scale
        stored[name], stored[f"{name}_scale_inv"] = scaled.to(torch.float8_e4m3fn), scales
    edit_weights(folder, lambda _: stored)
    edit_weights(meant, lambda _: plain)
    about = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "dynamic"}
    edit_json(folder / "config.json", quantization_config=about)
    return folder, meant


def sharded(source, root):
    folder = copied(source, root / "sharded")
    tensors = load_file(folder / SINGLE)
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({k: v for k, v in tensors.items() if places[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / SINGLE).unlink()
    return folder, source


def stale_files(source, root):
    """An older shard, an older single file, and old tensors in a shard that the index names."""
    folder, old = sharded(source, root)[0], scrambled(load_file(f"{source}/{SINGLE}"))
    for name in ("model-00003-of-00003.safetensors", SINGLE):
        save_file(old, folder / name)
    edit_weights(folder, lambda own: old | own, "model-00002-of-00002.safetensors")
    return folder, source


def stale_index(source, root):
    folder = sharded(source, root)[0]
    for shard in folder.glob("model-*"):
        shard.unlink()
    shutil.copy(f"{source}/{SINGLE}", folder)
    return folder, source


def pickled(source, root):
    folder = copied(source, root / "pickled")
    torch.save(load_file(folder / SINGLE), folder / "pytorch_model.bin")
    (folder / SINGLE).unlink()
    return folder, source


def tokenizer_template(source, root):
    folder = copied(source, root / "template")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder, source


def adapter(source, root, **options):
    """Of rank 4, written by peft itself, on the language model and the tower."""
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj", "qkv"]} | options
    model = get_peft_model(Oracle(source).model, LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(root / "adapter")
    model.merge_and_unload().save_pretrained(meant := copied(source, root / "meant"))
    return root / "adapter", meant


def uneven_adapter(source, root):
    patterns = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 1}}
    return adapter(source, root, use_rslora=True, **patterns)


def adapter_with_whole_layers(source, root):
    return adapter(source, root, modules_to_save=["down_proj"], bias="lora_only")


def adapter_with_old_names(source, root):
    """As transformers 4.51 laid Qwen2.5-VL out."""
    folder, meant = adapter(source, root)

    def old(name):
        return name.replace("model.language_model.", "model.").replace(".model.visual.", ".visual.")

    edit_weights(folder, lambda t: {old(k): v for k, v in t.items()}, "adapter_model.safetensors")
    return folder, meant


def read_json(path):
    return json.loads(path.read_text())


def with_ends(source, folder, tokenizer, generation):
    """A copy whose files state these end tokens. With None it has no generation config."""
    folder = copied(source, folder)
    edit_json(folder / "tokenizer_config.json", eos_token=tokenizer)
    (folder / "generation_config.json").unlink()
    if generation:
        end = AutoTokenizer.from_pretrained(source).convert_tokens_to_ids(generation)
        GenerationConfig(eos_token_id=end).save_pretrained(folder)
    return folder


def in_old_layout(folder):
    """Rewrites the folder's files as transformers 4 wrote them, with an unusual `rope_theta`."""
    config = read_json(folder / "config.json")
    text = config.get("text_config", config)
    if (rope := text.get("rope_parameters", {})).get("rope_type") == "default":
        del text["rope_parameters"], rope["rope_theta"]
        text |= {"rope_theta": 123456.0, "rope_scaling": rope}
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = read_json(folder / "tokenizer_config.json")
    if isinstance(tokenizer.get("extra_special_tokens"), list):
        tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")
    tokenizer["chat_template"] = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    if (folder / "processor_config.json").exists():
        whole = read_json(folder / "processor_config.json")
        images = whole.pop("image_processor")
        if config["model_type"] in ("qwen2_vl", "qwen2_5_vl"):  # One file serves video too.
            size = images.pop("size")
            images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
            del whole["video_processor"]
        elif video := whole.pop("video_processor", None):
            (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
        (folder / "processor_config.json").write_text(json.dumps(whole))
        template = {"chat_template": tokenizer["chat_template"]}
        (folder / "chat_template.json").write_text(json.dumps(template))
    return folder
