import pytest
import torch

from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow, UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.settings.data import DataSettings
from tests.rows import image_row, picture, text_row, video_row


def encode(path, row, max_tokens=0, processor=None, dtype=torch.float32, template=None, **settings):
    settings = DataSettings(**settings)
    spec = ModelSpec(ModelSettings(path, processor=processor or {}, chat_template=template))
    return PromptEncoder(spec, settings, max_tokens, dtype).encode(
        open_rows([row], settings, "data")[0]
    )


def test_the_limit_is_measured_after_expansion_and_nothing_is_cut(tiny):
    encoded = encode(tiny("qwen3_vl"), image_row())
    tokens = len(encoded.prompt.ids)
    tokenizer = ModelSpec(ModelSettings(tiny("qwen3_vl"))).tokenizer
    assert tokens == len(tokenizer(encoded.prompt.text, add_special_tokens=False).input_ids) + 5
    assert len(encode(tiny("qwen3_vl"), image_row(), max_prompt_tokens=tokens).prompt.ids) == tokens
    with pytest.raises(BadRow, match=f"{tokens} tokens, over data.max_prompt_tokens={tokens - 1}"):
        encode(tiny("qwen3_vl"), image_row(), max_prompt_tokens=tokens - 1)


def test_a_prompt_must_leave_room_for_its_completion(tiny):
    with pytest.raises(BadRow, match="context of 8192"):
        encode(tiny("llama"), text_row(), max_tokens=8190)


def test_a_text_row_has_no_media_inputs(tiny):
    assert encode(tiny("qwen3_vl"), text_row()).prompt.media == {}


@pytest.mark.parametrize(
    ("family", "text"),
    [
        *(("qwen3_vl", text) for text in ("<|image_pad|>", "<|video_pad|>", "<|vision_start|>")),
        ("gemma4", "<|audio|>"),
        ("glm4v", "<|begin_of_video|>"),
        ("internvl", "<IMG_CONTEXT>"),
        ("mistral3", "[IMG]"),
    ],
)
def test_special_token_text_cannot_desynchronise_the_media(tiny, family, text):
    with pytest.raises(BadRow, match="reserves for media"):
        encode(tiny(family), image_row() | {"prompt": f"What does {text} mean?"})


@pytest.mark.parametrize(
    ("family", "row", "cause"),
    [
        ("llama", image_row(), "image input"),
        ("llava", video_row(), "video input"),
        ("smolvlm", image_row() | {"videos": video_row()["videos"]}, "images and video in one"),
    ],
)
def test_media_that_the_model_cannot_take_is_named(tiny, family, row, cause):
    with pytest.raises(BadRow, match=cause):
        encode(tiny(family), row)


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "llava"])
def test_thin_images_are_handled_or_named(tiny, family):
    assert encode(tiny(family), image_row(size=(198, 24))).prompt.media
    with pytest.raises(BadRow, match="1093"):
        encode(tiny(family), image_row(size=(1093, 5)))


@pytest.mark.parametrize(
    ("family", "seen"),
    [
        ("qwen3_vl", (80, 32)),
        ("idefics3", (64, 32)),
        ("llava", (32, 32)),
        ("gemma4", (176, 80)),
        ("internvl", (64, 32)),
        ("glm4v", (80, 32)),
        ("mistral3", (64, 32)),
    ],
)
def test_rewards_can_see_both_sizes_of_an_image(tiny, family, seen):
    columns = encode(tiny(family), image_row(size=(200, 100))).columns
    assert (columns["image_sizes"], columns["model_image_sizes"]) == ([(200, 100)], [seen])
    if family in ("gemma4", "internvl", "glm4v"):
        row = image_row(size=(200, 100)) | video_row() | {"prompt": "<video> or <image>?"}
        assert encode(tiny(family), row).columns["model_image_sizes"] == [seen]


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "internvl", "glm4v", "mistral3"])
def test_a_template_that_takes_only_text_gets_the_models_own_placeholders(tiny, family):
    row = image_row() | (video_row() if family in ("gemma4", "internvl", "glm4v") else {})
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    expected = encode(tiny(family), row).prompt
    found = encode(tiny(family), row, template=template).prompt
    assert found.text.replace("\n", "") in expected.text.replace("\n", "")
    assert torch.equal(found.media["pixel_values"], expected.media["pixel_values"])


@pytest.mark.parametrize("options", [{"max_patches": 1}, {"crop_to_patches": False}])
def test_internvl_can_be_held_to_one_tile(tiny, options):
    group = encode(tiny("internvl"), image_row(size=(200, 100)), processor=options)
    assert group.columns["model_image_sizes"] == [(32, 32)]
    assert len(group.prompt.media["pixel_values"]) == 1


def test_a_video_keeps_its_timestamps(tiny):
    encoded = encode(tiny("qwen3_vl"), video_row())
    text = ModelSpec(ModelSettings(tiny("qwen3_vl"))).tokenizer.decode(encoded.prompt.ids.tolist())
    assert "<0.2 seconds>" in text and "<1.2 seconds>" in text
    assert text.count(" seconds>") == 2


def test_text_after_a_long_video_starts_past_its_last_time_step(tiny):
    positions = encode(tiny("qwen2_5_vl"), video_row(frames=12)).prompt.positions
    after = int((positions[:, 0] != positions[:, 1]).nonzero()[0].max()) + 1
    assert positions[after].tolist() == [int(positions[:after].max()) + 1] * 3


def test_video_positions_use_seconds_rounded_as_vllm_rounds_them(tiny):
    row = video_row() | {"videos": [{"video": video_row()["videos"][0], "fps": 2.002}]}
    for dtype, step in ((torch.float32, 0), (torch.bfloat16, 1)):  # 0.999 s is 1 s in bf16.
        encoded = encode(tiny("qwen2_5_vl"), row, dtype=dtype)
        times = encoded.prompt.positions[encoded.prompt.media["mm_token_type_ids"][0] == 2, 0]
        assert times[-1] - times[0] == step


def test_processor_options_apply_and_a_misspelt_one_is_refused(tiny):
    row, options = image_row(size=(64, 64)), {"max_pixels": 32 * 32, "min_pixels": 16 * 16}
    columns = encode(tiny("qwen3_vl"), row, processor=options).columns
    assert columns["model_image_sizes"] == [(32, 32)]
    columns = encode(tiny("qwen3_vl"), row, processor={"max_pixels": 1024}).columns
    assert columns["model_image_sizes"] == [(32, 32)]
    with pytest.raises(UserError, match="model.processor.max_pixel is not an option"):
        encode(tiny("qwen3_vl"), row, processor={"max_pixel": 1024})


def test_the_teacher_refuses_only_an_observation_that_would_be_kept(tiny):
    student, teacher = (
        PromptEncoder(ModelSpec(ModelSettings(tiny(family))), DataSettings())
        for family in ("qwen3_vl", "qwen3")
    )
    student.teacher = teacher
    given = open_rows([text_row()], DataSettings(), "data")[0], [ToolResult([picture(0)])], 0
    assert ObservationEncoder(student).encode_results(*given, max_tokens=5) is None
    with pytest.raises(BadRow, match="for the teacher, it has an image, which teacher.path="):
        ObservationEncoder(student).encode_results(*given, max_tokens=999)
