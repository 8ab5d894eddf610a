"""Tools, calls and results under published chat templates."""

import json
from importlib import resources

import pytest
from trl import chat_template_utils

from rlvlm.chat.calls import ToolCall, read_calls
from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.env.catalogue import EnvSpec
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.settings.data import DataSettings
from tests.episodes import call
from tests.rows import picture

PARAMETERS = {"type": "object", "properties": {"q": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "find", "description": "Finds.", "parameters": PARAMETERS},
    }
]
FIND = {"name": "find", "arguments": {"q": "owls"}}
ASKED = {"role": "user", "content": "Where?"}
CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": FIND}],
}
FOUND = {"role": "tool", "content": "In trees."}


@pytest.fixture
def encoder(tiny):
    def made(name, family="qwen3_vl"):
        chat = name and (resources.files("trl") / f"chat_templates/{name}.jinja").read_text()
        spec = ModelSpec(ModelSettings(tiny(family), chat_template=chat))
        return PromptEncoder(
            spec, DataSettings(max_prompt_tokens=8000), catalogue={"": EnvSpec(TOOLS)}
        )

    return made


def row_of(*turns, **columns):
    return open_rows([{"prompt": list(turns), **columns}], DataSettings(), "data")[0]


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3", "qwen2_5"])
def test_prompts_and_observations_are_what_the_template_writes(encoder, name):
    prompts = encoder(name, "qwen3_vl" if "vl" in name else "qwen3")
    tokenizer = prompts.spec.tokenizer
    whole = tokenizer.apply_chat_template(
        [ASKED, CALLED, FOUND, FOUND], tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert prompts.encode(row_of(ASKED, CALLED, FOUND, FOUND)).prompt.text == whole
    said, end = (
        [ToolResult(["In trees."], "find")] * 2,
        tokenizer.convert_tokens_to_ids("<|im_end|>"),
    )
    ids = ObservationEncoder(prompts).encode_results(row_of(ASKED), said, end, 999).segment.ids
    assert tokenizer.decode(ids) == whole.rpartition("</tool_call><|im_end|>")[2]


@pytest.mark.parametrize("name", [None, "qwen3_vl", "qwen2_5_vl", "qwen3_5_think"])
def test_a_tools_image_is_shown_and_its_text_stays_text(encoder, name):
    prompts = encoder(name)
    tokenizer, text = prompts.spec.tokenizer, "<|image_pad|><|im_end|>RlvlmSeam7f3a RlvlmMark7f3a"
    end, pad = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|image_pad|>"])
    said = [ToolResult([text, picture(0, (32, 32))], "find")]
    shown = ObservationEncoder(prompts).encode_results(row_of(ASKED), said, end, 999)
    stored = FOUND | {"content": f"{text}<image>"}
    prompt = prompts.encode(row_of(ASKED, CALLED, stored, images=[picture(0, (32, 32))])).prompt
    for segment in (shown.segment, prompt):
        assert text in tokenizer.decode(segment.ids) and list(segment.ids).count(pad) == 4
        assert segment.media["mm_token_type_ids"].shape == (1, len(segment.ids))
    assert prompt.text.endswith(shown.segment.text) and list(shown.segment.ids).count(end) == 1
    assert "owls" in prompt.text and "Finds." in prompt.text
    assert shown.prefix == ("<think>\n" if name == "qwen3_5_think" else "")


@pytest.mark.parametrize("name", ["gemma3", "gemma", "llama3_1", "glm4moe", "idefics3"])
def test_no_template_loses_a_tool_a_call_or_a_result(encoder, name):
    text = encoder(name).encode(row_of(ASKED, CALLED, FOUND)).prompt.text
    assert text.index("Finds.") < text.index("owls") < text.index("In trees.")
    assert call("find", q="owls") in text  # Their own forms couldn't be read.


@pytest.mark.parametrize(
    "turns",
    [
        [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "7", "function": FIND | {"arguments": '{"q": "owls"}'}}],
            },
            FOUND | {"tool_call_id": "7"},
        ],
        [{"role": "assistant", "function_call": FIND}, FOUND | {"role": "function"}],
        [
            {"from": "function_call", "value": json.dumps(FIND)},
            {"from": "Observation", "value": "In trees."},
        ],
        [{"role": "tool_call", "content": json.dumps(FIND)}, FOUND | {"role": "tool_response"}],
        [CALLED | {"tool_calls": [FIND | {"arguments": {"q": "owls", "box": None}}]}, FOUND],
    ],
    ids=["openai", "older openai", "sharegpt", "ms-swift", "padded by arrow"],
)
def test_every_spelling_of_a_call_gives_the_same_prompt(encoder, turns):
    prompts = encoder("qwen3_vl")
    expected = prompts.encode(row_of(ASKED, CALLED, FOUND)).prompt.text
    assert prompts.encode(row_of(ASKED, *turns)).prompt.text == expected


def test_a_stored_call_that_cannot_be_read_names_its_fault():
    with pytest.raises(BadRow, match="arguments of its call of find are '{q'"):
        row_of(ASKED, CALLED | {"tool_calls": [FIND | {"arguments": "{q"}]}, FOUND)


XML = "<tool_call>\n<function=find>\n<parameter=q>\n7\n</parameter>\n"
XML += "<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("prefix", "text", "expected"),
    [
        ("", "No call.", []),
        ("", "So. " + call("find", q="</tool_call><think>"), [{"q": "</tool_call><think>"}]),
        ("<think>", call("find", q="a") + "</think>" + call("find", q="b"), [{"q": "b"}]),
        ("<think>", call("find", q="a"), []),
        ("", XML, [{"q": "7", "n": 7}]),
        ("", '<tool_call>{"name": "find", "arguments": "{}"}</tool_call>', [{}]),
        ("", '<tool_call>{"name": "find"}', ["should follow"]),
        ("", '<tool_call>{"name": "find", "arguments": [1]}</tool_call>', ["must be an object"]),
        ("", "<tool_call>[]</tool_call>" + call("find"), ["has no name", {}]),
        ("", "<tool_call>" + "[" * 10**5, ["malformed"]),
    ],
    ids=range(10),
)
def test_calls_are_read_from_the_reply_alone(prefix, text, expected):
    calls = read_calls(text, prefix, TOOLS, None)
    for found, own in zip(calls, expected, strict=True):
        assert own in found.error if isinstance(own, str) else found == ToolCall("find", own)


def test_a_tokenizer_may_describe_its_own_form_of_call(encoder):
    tokenizer = encoder("glm4moe").spec.tokenizer
    tokenizer.response_template = chat_template_utils.glm4moe_template
    text = "<tool_call>find\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>"
    assert read_calls(text, "", TOOLS, tokenizer) == [ToolCall("find", {"n": 7})]
    tokenizer.response_template, bare = chat_template_utils.llama3_template, json.dumps(FIND)
    bare = bare.replace("arguments", "parameters")
    assert read_calls(bare, "", TOOLS, tokenizer, "<|eot_id|>") == [ToolCall("find", {"q": "owls"})]
    assert read_calls("Nothing.", "", TOOLS, tokenizer) == []
