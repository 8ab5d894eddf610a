"""Tiny random models of each family, made without a download."""

import torch
import transformers as tf
from tokenizers import pre_tokenizers

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,  # More than the tokenizers have, as in real models.
    "max_position_embeddings": 8192,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
NORMALISE = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def template(image="", video=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{% if p.type == 'image' %}}{image}{{% elif p.type == 'video' %}}{video}"
        "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer(special=(), merges=(), **named):
    """Byte level. Its pad token is also an end token."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    made = tf.Qwen2Tokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=list(merges),
        extra_special_tokens=named,
    )
    made.add_tokens(["<|im_start|>", "<|im_end|>", *special], special_tokens=True)
    return made


def qwen_vl(family):
    tokens = tokenizer(QWEN_TOKENS)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokens.convert_tokens_to_ids(QWEN_TOKENS), strict=True))
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}
    text = TEXT | {"rope_parameters": rope}
    patches = {"patch_size": 8, "temporal_patch_size": 2}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 64, "spatial_merge_size": 2, **patches}
    options = {"size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}, **patches, **NORMALISE}
    if family in ("qwen2_vl", "qwen2_5_vl"):
        text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
        del text["head_dim"]
        video = tf.Qwen2VLVideoProcessor(**options)
        processor = tf.Qwen2VLProcessor if family == "qwen2_vl" else tf.Qwen2_5_VLProcessor
    else:
        rope["mrope_interleaved"] = True
        vision["num_position_embeddings"] = 16
        video = tf.Qwen3VLVideoProcessor(**options)
        processor = tf.Qwen3VLProcessor
    vision |= {"embed_dim": 64} if family == "qwen2_vl" else {"out_hidden_size": 64}
    if family != "qwen2_vl":
        vision["intermediate_size"] = 64
    if family == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [1], "window_size": 32, "tokens_per_second": 1}
    if family.startswith("qwen3_vl"):
        vision["deepstack_visual_indexes"] = [0]
    if family == "qwen3_vl_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
        text["norm_topk_prob"] = True
    if family == "qwen3_5_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
        text["shared_expert_intermediate_size"] = 64
    if family.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 1.0
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{part}_head_dim": 128 for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    tied = {"tie_word_embeddings": family == "qwen3_vl"}
    config = tf.AutoConfig.for_model(
        family, text_config=text | tied, vision_config=vision, **ids, **tied
    )
    chat = template(QWEN_IMAGE, QWEN_IMAGE.replace("image", "video"))
    return config, processor(tf.Qwen2VLImageProcessor(**options), tokens, video, chat)


def uneven_qwen3_5(family):
    """As in the real models, heads share keys. No two sizes are equal, so none can be mistaken."""
    config, processor = qwen_vl(family.removesuffix("_uneven"))
    kinds = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
    text = config.text_config
    text.update({"num_hidden_layers": 4, "layer_types": kinds})
    text.update({"num_attention_heads": 8, "num_key_value_heads": 4})
    text.update({"linear_num_key_heads": 6, "linear_num_value_heads": 12})
    text.update({"linear_key_head_dim": 16, "linear_value_head_dim": 10})
    text.rope_parameters |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    return config, processor


def qwen4(family):
    """Its indexer drops keys from the 12th token on, and often meets ties."""
    config, processor = uneven_qwen3_5("qwen3_5_moe")
    text = config.text_config.to_dict() | {"hc_count": 3, "hc_lowrank": 8}
    text |= {"num_hidden_layers": 3, "layer_types": text["layer_types"][:3]}
    text |= {"ple_layer_ids": [1, 3], "ple_embed_dim": 24, "heads_per_ngram": 2}
    text |= {"ngram_vocab_size_base": 200, "make_ngram_vocab_size_divisible_by": 1}
    text |= {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 24}
    text |= {"indexer_budget": 8, "indexer_compress_ratio": 4, "split_ngram_parts": 5}
    text |= {"eos_token_id": processor.tokenizer.convert_tokens_to_ids("<|endoftext|>")}
    text |= {"output_gate_type": "sigmoid"}
    parts = config.to_dict()
    del text["model_type"], parts["model_type"], parts["vision_config"]["model_type"]
    if family == "qwen4_exp":
        return tf.Qwen4ExpConfig(**parts | {"text_config": text}), processor
    processor.tokenizer.chat_template = template()
    return tf.Qwen4ExpTextConfig(**text), processor.tokenizer


def smolvlm(family):
    grid = [f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2)]
    special = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *grid]
    tokens = tokenizer(special)
    config = tf.AutoConfig.for_model(
        family,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        scale_factor=2,
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    options = {"image_seq_len": 4, "chat_template": template("<image>", "<video>")}
    if family == "idefics3":
        return config, tf.Idefics3Processor(tf.Idefics3ImageProcessor(**sizes), tokens, **options)
    video = tf.SmolVLMVideoProcessor(**sizes)
    return config, tf.SmolVLMProcessor(tf.SmolVLMImageProcessor(**sizes), tokens, video, **options)


def llava(family):
    tokens = tokenizer(["<image>"])
    grid = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]} if family != "llava" else {}
    config = tf.AutoConfig.for_model(
        family,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=tokens.convert_tokens_to_ids("<image>"),
        **grid,
    )
    images = tf.LlavaNextImageProcessor if grid else tf.CLIPImageProcessor
    processor = (tf.LlavaNextProcessor if grid else tf.LlavaProcessor)(
        images(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, **grid),
        tokens,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>"),
    )
    return config, processor


def gemma3(family):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokens = tokenizer(image_token="<image_soft_token>", **names)
    tokens.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # As Gemma's own has.
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    config = tf.Gemma3Config(
        text_config=TEXT | layers | {"query_pre_attn_scalar": 32},
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokens.boi_token_id,
        eoi_token_index=tokens.eoi_token_id,
        image_token_index=tokens.image_token_id,
    )
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, tf.Gemma3Processor(images, tokens, template("<start_of_image>"), 4)


def gemma4(family):
    """`gemma4` is built like 26B-A4B, and `gemma4_small` like E2B, which also has ears."""
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokens = tokenizer(["<|video|>"], **names)
    ids = {f"{name}_id": tokens.convert_tokens_to_ids(text) for name, text in names.items()}
    ids["eoa_token_index"] = ids.pop("eoa_token_id")
    ids["video_token_id"] = tokens.convert_tokens_to_ids("<|video|>")
    text = TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    text |= {"global_head_dim": 64, "final_logit_softcapping": 2.0}
    text |= {"pad_token_id": 0, "vocab_size_per_layer_input": TEXT["vocab_size"]}
    patches = {"patch_size": 8, "pooling_kernel_size": 2}
    vision = {key: value for key, value in VISION.items() if key != "image_size"} | patches
    vision |= {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 160}
    audio = None
    if family == "gemma4":
        text |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        text["moe_intermediate_size"] = 96
        vision["standardize"] = True
    else:
        text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"] * 2}
        text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        text["hidden_size_per_layer_input"] = 16
        vision["use_clipped_linears"] = True
        audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        audio |= {"output_proj_dims": 16, "subsampling_conv_channels": [128, 4]}
    config = tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=audio, **ids)
    options = {"max_soft_tokens": 70, **patches}  # The least that the processor takes.
    return config, tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(**options),
        tokens,
        tf.Gemma4VideoProcessor(**options),
        template("<|image|>", "<|video|>"),
    )


def internvl(family):
    names = {"start_image_token": "<img>", "end_image_token": "</img>"}
    tokens = tokenizer(context_image_token="<IMG_CONTEXT>", video_token="<video>", **names)
    qwen2 = TEXT | {"model_type": "qwen2", "num_attention_heads": 2}  # As before InternVL 3.5.
    config = tf.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen3"} if family == "internvl" else qwen2,
        vision_config=VISION | {"attention_bias": True},
        image_token_id=tokens.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    size = {"height": 32, "width": 32}
    images = tf.GotOcr2ImageProcessor(size=size, max_patches=4)
    chat = template("<IMG_CONTEXT>\n", "<video>\n")
    return config, tf.InternVLProcessor(
        images, tokens, tf.InternVLVideoProcessor(size=size), 4, chat
    )


def glm4v(family):
    names, marks = {}, []
    for kind in ("image", "video"):
        own = {"start_": f"<|begin_of_{kind}|>", "": f"<|{kind}|>", "end_": f"<|end_of_{kind}|>"}
        names |= {f"{kind}_{part}token_id": text for part, text in own.items()}
        marks.append("".join(own.values()))
    tokens = tokenizer(names.values())
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    text = TEXT | {"rope_parameters": rope | {"mrope_section": [2, 3, 3]}}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
    patches = {"patch_size": 8, "temporal_patch_size": 2}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 64, "out_hidden_size": 64, **patches}
    config = tf.Glm4vConfig(
        text_config=text,
        vision_config=vision | {"intermediate_size": 96, "image_size": 32},
        **{name: tokens.convert_tokens_to_ids(text) for name, text in names.items()},
    )
    sizes = {"shortest_edge": 16 * 16, "longest_edge": 2 * 64 * 64}  # An image is two frames.
    images = tf.Glm4vImageProcessor(size=sizes, **patches)
    video = tf.Glm4vVideoProcessor(size=sizes, **patches)
    return config, tf.Glm4vProcessor(images, tokens, video, template(*marks))


def mistral3(family):
    """`mistral3` is built like Mistral Small, and `mistral3_mini` like Ministral 3."""
    tokens = tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    text = {"model_type": "mistral", "sliding_window": None}
    if family == "mistral3_mini":  # Its queries grow with their position, here from the 16th on.
        rope = {"original_max_position_embeddings": 16, "factor": 512.0}
        rope = tf.Ministral3Config().rope_parameters | rope
        text = {"model_type": "ministral3", "rope_parameters": rope}
    config = tf.Mistral3Config(
        text_config=TEXT | text,
        vision_config=VISION | {"model_type": "pixtral", "image_size": 64},
        image_token_index=tokens.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    images = tf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
    return config, tf.PixtralProcessor(images, tokens, 8, 2, template("[IMG]"))


def text_only(family):
    tokens = tokenizer()
    tokens.chat_template = template()
    extra = {
        "llama": {"tie_word_embeddings": True},
        "granite": {"logits_scaling": 4.0},
        "mistral": {"sliding_window": 16},
        "mixtral": {"num_local_experts": 4},
        "qwen3_moe": {
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 96,
            "mlp_only_layers": [0],
        },
        "gemma2": {  # Caps that are small enough to matter. Only eager attention applies the first.
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 4,
            "sliding_window": 16,
        },
    }.get(family, {})
    return tf.AutoConfig.for_model(family, **TEXT, **extra), tokens


BUILDERS = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], qwen_vl),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], qwen_vl),
    **dict.fromkeys(["qwen3_5_uneven", "qwen3_5_moe_uneven"], uneven_qwen3_5),
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], qwen4),
    **dict.fromkeys(["idefics3", "smolvlm"], smolvlm),
    **dict.fromkeys(["llava", "llava_next"], llava),
    "gemma3": gemma3,
    **dict.fromkeys(["gemma4", "gemma4_small"], gemma4),
    **dict.fromkeys(["internvl", "internvl_qwen2"], internvl),
    "glm4v": glm4v,
    **dict.fromkeys(["mistral3", "mistral3_mini"], mistral3),
    **dict.fromkeys(["llama", "qwen2", "qwen3", "granite", "mistral", "gemma2"], text_only),
    **dict.fromkeys(["qwen3_moe", "mixtral"], text_only),
}


def build(name, folder):
    """`name` is a family. It may end in `-tied` or `-untied`, or for Gemma 4 in `-causal`."""
    family, _, variant = name.partition("-")
    config, processor = BUILDERS[family](family)
    if variant == "causal":
        config.text_config.use_bidirectional_attention = None
    elif variant:
        tied = variant == "tied"
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    tokens = getattr(processor, "tokenizer", processor)
    auto = tf.AutoModelForCausalLM if processor is tokens else tf.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(config)
    with torch.no_grad():
        # The usual start is so near zero that positions and images would barely show.
        for key, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * 0.06)
            if key.endswith("A_log"):  # Or a head would forget at once, and hide a wrong state.
                parameter.sub_(5)
        for key, buffer in model.named_buffers():  # Gemma 4's would start with no effect.
            if key.endswith(("layer_scalar", "std_bias", "std_scale")):
                buffer.add_(torch.randn_like(buffer) * 0.2)
            elif key.endswith(("put_min", "put_max")):
                buffer.copy_(buffer.sign() * 2)
    ends = tokens.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    model.generation_config = tf.GenerationConfig(eos_token_id=ends, pad_token_id=ends[1])
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
