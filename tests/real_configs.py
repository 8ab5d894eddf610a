"""The sizes of the models that the GPU recipes name, whose Hub files the tests don't download."""

import transformers as tf

ROPE = {"rope_type": "default", "rope_theta": 5e6}
QWEN3 = {
    "vocab_size": 151936,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_parameters": ROPE | {"mrope_section": [24, 20, 20], "mrope_interleaved": True},
}
QWEN35 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "rope_parameters": ROPE | {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
}
QWEN4 = {
    "linear_num_value_heads": 48,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "output_gate_type": "sigmoid",
    "eos_token_id": 248044,
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size")
SIZES += ("num_attention_heads", "num_key_value_heads")


def text(*sizes, **others):
    return dict(zip(SIZES, sizes, strict=True)) | others


def tower(depth, width, inner, **others):
    return {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_heads": 16,
    } | others


def qwen3_tower(*sizes, deepstack):
    return tower(*sizes, deepstack_visual_indexes=deepstack, num_position_embeddings=2304)


EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# Each one's family, text and tower, and its published count of weights, in billions.
MODELS = {
    "Qwen/Qwen2.5-1.5B-Instruct": (
        "qwen2",
        text(28, 1536, 8960, 12, 2, vocab_size=151936, tie_word_embeddings=True),
        None,
        1.54,
    ),
    "Qwen/Qwen2.5-VL-7B-Instruct": (
        "qwen2_5_vl",
        text(28, 3584, 18944, 28, 4, rope_parameters=ROPE | {"mrope_section": [16, 24, 24]}),
        tower(32, 1280, 3420),
        8.29,
    ),
    "Qwen/Qwen3-VL-2B-Instruct": (
        "qwen3_vl",
        text(28, 2048, 6144, 16, 8, tie_word_embeddings=True, **QWEN3),
        qwen3_tower(24, 1024, 4096, deepstack=[5, 11, 17]),
        2.13,
    ),
    "Qwen/Qwen3-VL-8B-Instruct": (
        "qwen3_vl",
        text(36, 4096, 12288, 32, 8, **QWEN3),
        qwen3_tower(27, 1152, 4304, deepstack=[8, 16, 24]),
        8.77,
    ),
    "Qwen/Qwen3.5-9B": (
        "qwen3_5",
        text(32, 4096, 12288, 16, 4, **QWEN35),
        tower(27, 1152, 4304, num_position_embeddings=2304),
        9.41,  # Without the layer that predicts further tokens, which transformers leaves out.
    ),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": (
        "qwen3_vl_moe",
        text(48, 2048, 6144, 32, 4, **QWEN3, **EXPERTS),
        qwen3_tower(27, 1152, 4304, deepstack=[8, 16, 24]),
        31.07,
    ),
    "Qwen/Qwen3.8-Flash-Next": (
        "qwen4_exp",
        text(48, 2560, 640, 24, 2, **QWEN35 | QWEN4),
        tower(27, 1152, 4304, num_position_embeddings=2304),
        177.39,  # Of about 180, with the layer that predicts further tokens.
    ),
}


def write_config(name, folder, layers=None, tower_layers=None):
    """At its full depth, unless the layers are given."""
    family, language, vision, _ = MODELS[name]
    parts = language | {"num_hidden_layers": layers or language["num_hidden_layers"]}
    if vision:
        vision = vision | {"out_hidden_size": language["hidden_size"]}
        if tower_layers:
            vision |= {"depth": tower_layers, "fullatt_block_indexes": [0]}
            vision |= {"deepstack_visual_indexes": [0]} if "qwen3_vl" in family else {}
        tied = language.get("tie_word_embeddings", False)
        parts = {"text_config": parts, "vision_config": vision, "tie_word_embeddings": tied}
    tf.AutoConfig.for_model(family, **parts).save_pretrained(folder)
    return folder
