"""What reaches the prompt: thinking switches, prefills, and all that a row holds."""

import json
from importlib import resources

import pytest
import transformers as tf

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow, UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.rewards import accuracy, format
from rlvlm.trainer.inputs.composition import compose
from tests import folders
from tests.rows import image_row, picture, text_row, video_row
from tests.tiny import template

OPENING = "<|im_start|>assistant\n"
THINKING = template() + (
    "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


@pytest.fixture
def encode(tiny, tmp_path):
    def encoded(row, family="llama", chat=None, **overrides):
        folder = family if "/" in str(family) else tiny(family)
        if chat:
            folder = folders.copied(folder, tmp_path / str(len(list(tmp_path.iterdir()))))
            (folder / "chat_template.jinja").write_text(chat)
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        settings = compose({"model.path": folder, **overrides})
        rows = open_rows([row], settings.data, "data")
        return PromptEncoder(ModelSpec(settings.model), settings.data).encode(rows[0])

    return encoded


def scores(function, group, completions):
    columns = {name: [value] * len(completions) for name, value in group.columns.items()}
    return function(completions, **columns)


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_rewards_know_that_the_template_opened_the_block(encode, family):
    group = encode(text_row(), family, THINKING)
    assert group.prompt.text.endswith(f"{OPENING}<think>\n")
    completions = ["Hm.</think><answer>7</answer>", r"It may be \boxed{7}, or", "It is 7."]
    assert scores(format, group, completions) == scores(accuracy, group, completions) == [1, 0, 0]


def test_special_tokens_reach_rewards_except_the_end_and_padding(tiny, tmp_path):
    folder = folders.copied(tiny("llama"), tmp_path / "model")
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    marks = ["<think>", "</think>", "<answer>", "</answer>", "<|box_start|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.save_pretrained(folder)
    text = "<think>Not 3.</think><answer>7</answer>"
    ids = tokenizer.encode(f"{text}<|box_start|><|endoftext|><|im_end|>")
    assert ModelSpec(compose({"model.path": folder}).model).decode(ids) == f"{text}<|box_start|>"


def test_a_thinking_switch_is_passed_and_a_rows_own_comes_first(encode):
    def thinks(row=(), **overrides):
        group = encode(text_row() | dict(row), chat=THINKING, **overrides)
        assert ("completion_prefix" in group.columns) == group.prompt.text.endswith("<think>\n")
        return "completion_prefix" in group.columns

    off = {"data__template_kwargs__enable_thinking": False}
    assert thinks() and not thinks(**off)
    assert thinks({"chat_template_kwargs": '{"enable_thinking": true}'}, **off)
    assert not thinks({"enable_thinking": "FALSE"}) and not thinks({"enable_thinking": 0.0})
    with pytest.raises(UserError, match="enable_thinkng would do nothing.*enable_thinking"):
        thinks(data__template_kwargs={"enable_thinkng": False})


def test_every_completion_starts_after_the_prefill(encode):
    group = encode(text_row(), data__prefill=r"So \boxed{")
    assert group.prompt.text.endswith(OPENING + r"So \boxed{")
    assert scores(accuracy, group, ["7} of 9", "8}"]) == [1, 0]
    for prefill in ("Let me", "<think>Let me"):
        group = encode(text_row(), chat=THINKING, data__prefill=prefill)
        assert group.prompt.text.endswith(f"{OPENING}<think>\nLet me")
        assert group.columns["completion_prefix"] == "<think>\nLet me"


@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_a_last_assistant_turn_is_a_prefill_only_in_a_prompt_column(encode, family):
    chat = [turn("user", "Why?"), turn("assistant", "It is ")]
    options = {"data__prefill": "No", "data__prompt_template": "{{ content }}!"}
    group = encode({"prompt": chat}, family, **options)
    assert group.prompt.text.endswith(f"Why?!<|im_end|>\n{OPENING}It is ")
    assert (group.columns["answer"], group.columns["completion_prefix"]) == (None, "It is ")
    assert group.data_prompt == chat
    group = encode({"messages": chat}, family)
    assert group.prompt.text.endswith(OPENING) and group.columns["answer"] == "It is "


@pytest.mark.parametrize("name", ["qwen3", "qwen3_vl", "qwen2_5", "glm4moe", "llama3_1", "gemma3"])
def test_published_templates_give_what_transformers_gives(encode, tiny, name):
    chat = (resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny("llama"))
    messages = [turn("system", "Be brief."), turn("user", "1?")]
    messages += [turn("assistant", "<think>\nHm.\n</think>\n\n1."), turn("user", "2?\nOr 3? ")]
    tools = None if name == "gemma3" else TOOLS
    for prefill in ([], [turn("assistant", "It is")]):
        options = {"add_generation_prompt": not prefill, "continue_final_message": bool(prefill)}
        expected = tokenizer.apply_chat_template(
            messages + prefill, tools, chat_template=chat, tokenize=False, **options
        )
        row = {"prompt": messages + prefill, "tools": json.dumps(tools) if tools else None}
        for family in ("llama", "qwen3_vl"):
            assert encode(row, family, chat).prompt.text == expected


def test_a_chat_template_file_replaces_the_models_and_is_saved(encode, tiny, tmp_path):
    (file := tmp_path / "mine.jinja").write_text(THINKING)
    assert encode(text_row(), model__chat_template=file).prompt.text.endswith("<think>\n")
    settings = compose({"model.path": tiny("qwen3_vl"), "model.chat_template": file})
    ModelSpec(settings.model).processor.save_pretrained(tmp_path / "saved")
    assert tf.AutoProcessor.from_pretrained(tmp_path / "saved").chat_template == THINKING
    file.write_text("{{ messages }}{% if %}")
    for name, cause in [(file, "isn't valid Jinja"), ("absent.jinja", "can't be read")]:
        with pytest.raises(UserError, match=f"model.chat_template.*{cause}"):
            encode(text_row(), model__chat_template=name)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3"])
def test_a_template_that_only_the_tokenizer_has_is_used(encode, tiny, tmp_path, family):
    expected = encode(image_row(), family).prompt.ids.tolist()
    folder, _ = folders.tokenizer_template(tiny(family), tmp_path)
    assert encode(image_row(), folder).prompt.ids.tolist() == expected
    for content in (
        "m.content",
        "'' + m.content",
        "m.content if m.content is string",
    ):  # These take only strings.
        plain = f"{{% for m in messages %}}<|im_start|>user\n{{{{ {content} }}}}{{% endfor %}}"
        plain += f"<|im_end|>\n{OPENING}{{{{ '' }}}}"
        folders.edit_json(folder / "tokenizer_config.json", chat_template=plain)
        assert encode(image_row(), folder).prompt.ids.tolist() == expected


def test_system_and_history_columns_and_a_turns_name_are_honoured(encode):
    row = {"query": "3?", "system": "Use <image>.", "history": [["1?", "One."]]}
    text = encode(row).prompt.text.replace("<|im_start|>", "").replace("<|im_end|>", "")
    assert text == "system\nUse <image>.\nuser\n1?\nassistant\nOne.\nuser\n3?\nassistant\n"
    assert encode(row, data__ignore=["system", "history"]).prompt.text.count("<|im_start|>") == 2
    named = "{{ messages[0].name }}: {{ messages[0].content }}"
    assert encode({"prompt": [turn("user", "Hi", name="Ann")]}, chat=named).prompt.text == "Ann: Hi"


CALL = turn("assistant", None, tool_calls=[{"function": {"name": "zoom", "arguments": {}}}])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [turn("user", "1?"), CALL]}, "has tool_calls, but no result follows"),
        ({"prompt": [turn("user", "1?", images=["a.png"])]}, "user turn has images"),
        ({"prompt": "1?", "tools": '[{"name": '}, "JSON schemas"),
        ({"prompt": "?", "history": [{"user": "1?", "assistant": "1."}]}, "its history has"),
        ({"prompt": "?", "enable_thinking": "maybe"}, "not true or false"),
        (
            {"prompt": "?", "chat_template_kwargs": {"enable_thinkng": 0}},
            "no option enable_thinkng",
        ),
        ({"prompt": "<audio>What is said?"}, "placeholder <audio>"),
        ({"prompt": "What is said?", "audios": ["a.wav"]}, "column audios"),
        ({"prompt": "Find <ref-object>."}, "placeholder <ref-object>"),
        ({"prompt": "What is in <bbox>?", "objects": {"bbox": [[1, 2, 3, 4]]}}, "<bbox>"),
        (
            {"messages": [turn("user", "?"), turn("assistant", "<bbox>")], "objects": {"bbox": 1}},
            "<bbox>",
        ),
        (image_row() | {"image_2": picture(1)}, "column image_2"),
        ({"prompt": [turn("user", [{"image": picture(1), "text": "Why?"}])]}, "also holds text"),
        ({"prompt": [turn("system", "A"), turn("user", "?")], "system": "B"}, "column system"),
        ({"prompt": "?", "images": [{"image": picture(1), "crop": [1]}]}, "option crop"),
        ({"prompt": "?", "videos": [{"video": "a.mp4", "start_time": 3}]}, "option start_time"),
        ({"prompt": "?", "videos": [{"video": "a.mp4", "sample_fps": 3}]}, "a file takes fps"),
        ({"prompt": [turn("user", "?"), turn("assistant", "<image>")]}, "can't hold media"),
    ],
)
def test_what_cannot_reach_the_prompt_names_its_row(encode, row, cause):
    with pytest.raises(BadRow, match=cause):
        encode(row, "qwen3_vl")


def test_markup_and_labels_are_not_mistaken_for_placeholders_or_tools(encode):
    text = "Give <bbox>1</bbox>, or <bbox>, for <audio></audio>, as {'type': 'text'}."
    row = {"prompt": text, "tools": "hammer, saw", "history": "Founded in 1901.", "audio": "en"}
    assert encode(row, "qwen3_vl").prompt.text == f"<|im_start|>user\n{text}<|im_end|>\n{OPENING}"


def test_a_tables_padding_and_an_ignored_tag_refuse_nothing(encode):
    row = {"prompt": [turn("user", "Is <audio> HTML?", tool_calls="[]")], "audios": "[]"}
    row |= {"audio": [None], "image_2": {"bytes": None, "path": None}, "tools": "[]"}
    assert "Is <audio> HTML?" in encode(row, data__ignore=["audio"]).prompt.text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507"])
def test_a_rows_prefill_may_open_the_block(encode, name):
    chat = (resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
    group = encode({"prompt": [turn("user", "?"), turn("assistant", "<think>\nOkay,")]}, chat=chat)
    assert group.prompt.text.endswith(f"{OPENING}<think>\nOkay,")
    assert group.columns["completion_prefix"] == "<think>\nOkay,"


def test_a_turn_that_the_template_drops_is_named_and_one_that_it_rewrites_is_not(encode):
    row = {"prompt": [turn("system", "Be brief."), turn("user", "Why?")]}
    with pytest.raises(BadRow, match="leaves out its system text"):
        encode(row, chat="{{ messages[-1].content }}")
    only_text = "{% for p in messages[0].content %}{{ p.text }}{% endfor %}"
    with pytest.raises(BadRow, match="leaves out its user"):
        encode(image_row(), "qwen3_vl", only_text)
    loud = "{% for m in messages %}{{ m.content | upper }}{% endfor %}"
    assert encode(row, chat=loud).prompt.text == "BE BRIEF.WHY?"


def video(frames, size=(32, 32), **options):
    clip = [picture(frame, size) for frame in range(frames)]
    return video_row() | {"videos": [{"video": clip, **options}]}


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_pixel_limits_are_quiet_and_are_saved_with_the_processor(encode, tiny, tmp_path, family):
    row = video(4, (64, 64)) | {"images": [picture(0, (64, 64))]}
    limit = {"model.processor.max_pixels": 16 * 16}
    spec = ModelSpec(compose({"model.path": tiny(family), **limit}).model)
    spec.processor.save_pretrained(saved := folders.copied(tiny(family), tmp_path / "saved"))
    for media in (encode(row, family, **limit).prompt.media, encode(row, saved).prompt.media):
        assert media["image_grid_thw"].tolist() == [[1, 2, 2]]
        assert media["video_grid_thw"].tolist() == [[2, 2, 2]]


def time_positions(group):
    times = group.prompt.positions[group.prompt.media["mm_token_type_ids"][0] == 2, 0]
    return sorted(set((times - times[0]).tolist()))


def test_a_cut_video_has_the_rate_of_the_cut(encode):
    group = encode(video(120, video_start=10, video_end=14), "qwen2_5_vl")
    assert time_positions(group) == [0, 1, 2, 3]


def test_sample_fps_is_the_rate_of_a_list_of_frames(encode):
    assert time_positions(encode(video(8, sample_fps=0.5), "qwen2_5_vl")) == [0, 4, 8, 12]
    group = encode(video(8, sample_fps=8), "qwen3_vl")
    assert group.prompt.media["video_grid_thw"][0, 0] == 4  # All eight frames, in pairs.
    assert time_positions(encode(video(16, sample_fps=4, fps=2), "qwen2_5_vl")) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen2_5_vl"])
def test_pixel_limits_bound_each_frame(encode, family):
    def pixels(row, folder, **overrides):
        _, height, width = encode(row, folder, **overrides).prompt.media["video_grid_thw"][0]
        return int(height * width) * 8 * 8

    size = {"shortest_edge": 64 * 64, "longest_edge": 10**7}
    options = {"model__processor__size": size, "model__processor__max_pixels": 32 * 32}
    assert pixels(video(4, (128, 128)), family, model__processor__size=size) == 128 * 128
    assert pixels(video(4, (128, 128)), family, **options) == 32 * 32
    size["shortest_edge"] = 16 * 16
    assert pixels(video(2, (16, 16)), family, model__processor__min_pixels=32 * 32) == 32 * 32
    for own in ({"max_pixels": 1100}, {"total_pixels": 2200}):
        assert pixels(video(4, (128, 128), **own), family, model__processor__size=size) == 32 * 32


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, (80, 32)),
        ({"max_pixels": 600}, (32, 16)),
        ({"resized_width": 16, "resized_height": 48}, (16, 48)),
    ],
)
def test_an_images_own_size_limits_are_honoured(encode, options, seen):
    parts = [{"type": "image", "image": picture(0, (200, 100)), **options}, "Why?"]
    columns = encode({"prompt": [turn("user", parts)]}, "qwen3_vl").columns
    assert (columns["image_sizes"], columns["model_image_sizes"]) == ([(200, 100)], [seen])
