"""Under each of TRL's chat templates, a trace teaches what an episode shows and can read."""

from contextlib import suppress
from importlib import resources

import pytest
from trl.chat_template_utils import add_response_schema

from rlvlm.chat.calls import ToolCall, read_calls
from rlvlm.chat.conversation import ToolResult
from rlvlm.chat.demonstrations import DemonstrationEncoder
from rlvlm.chat.observations import ObservationEncoder
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.env.catalogue import EnvSpec
from rlvlm.errors import BadRow
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.settings.data import DataSettings
from tests.conftest import cases

FOLDER = resources.files("trl") / "chat_templates"
NAMES = [file.name.removesuffix(".jinja") for file in FOLDER.iterdir() if ".jinja" in file.name]
NAMES = sorted(name for name in NAMES if not name.endswith("_training"))
#: These take only typed parts, which a model without a processor doesn't give.
NEED_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
END_TOKENS = ["<turn|>", "<|tool_response>", "<end_of_turn>", "<|eot_id|>", "<|observation|>"]
END_TOKENS += ["<|return|>", "<|call|>", "<｜end▁of▁sentence｜>", "<|END_OF_TURN_TOKEN|>"]
BLOCKS = {"<think>": "</think>", "<|channel>thought": "<channel|>", "[THINK]": "[/THINK]"}

ARGUMENTS = {"q": "1.10", "on": False, "near": ["a"]}
TYPES = {"q": {"type": "string"}, "on": {"type": "boolean"}}
TYPES["near"] = {"type": "array", "items": {"type": "string"}}
PROPERTIES = {name: schema | {"description": "Any."} for name, schema in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["q"]}
FUNCTION = {"name": "find", "description": "Finds.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def trace(reasoning):
    called = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": ARGUMENTS}]}
    replies = [called, {"role": "assistant", "content": "Up."}]
    first, last = (reply | {"reasoning_content": reasoning} for reply in replies)
    messages = [{"role": "user", "content": "Where?"}, first, {"role": "tool", "content": "Trees."}]
    return {"messages": [*messages, last], "tools": TOOLS}


def spec_with(tiny, name, described):
    """With the template's end tokens, and if `described` the `response_template` that TRL has."""
    template = (FOLDER / f"{name}.jinja").read_text()
    family = "idefics3" if name in NEED_PARTS else "qwen3"
    spec = ModelSpec(ModelSettings(tiny(family), chat_template=template))
    spec.tokenizer.add_tokens(END_TOKENS, special_tokens=True)
    spec.tokenizer.bos_token = "<|im_start|>"
    spec.generation_config.eos_token_id += spec.tokenizer.convert_tokens_to_ids(END_TOKENS)
    if described:
        with suppress(ValueError):
            add_response_schema(spec.tokenizer)
    return spec


@pytest.mark.parametrize("described", [False, True])
@pytest.mark.parametrize(
    "name", cases(NAMES, "gemma4_v10", "glm4moe", "mistral_medium_3_5", "qwen3_5_think", "llama3_1")
)
def test_a_trace_is_the_episode_that_it_shows(tiny, name, described):
    spec = spec_with(tiny, name, described)
    has_switch = "enable_thinking" in spec.tokenizer.chat_template
    for thinks in (True, False):
        options = {"enable_thinking": thinks} if has_switch else {}
        settings = DataSettings(max_prompt_tokens=8000, template_kwargs=options)
        row = open_rows([trace("Hm." if thinks else None)], settings, "data", supervised=True)[0]
        try:
            group = DemonstrationEncoder(spec, settings).encode(row)
        except BadRow as error:
            assert thinks and not has_switch and "thinking off" in str(error)
            continue
        called, observation, answered = group.episodes[0].segments
        prefix, last_id = group.columns.get("completion_prefix", ""), int(called.ids[-1])

        player = PromptEncoder(spec, settings, catalogue={"": EnvSpec(TOOLS)})
        asked = open_rows([{"prompt": "Where?"}], settings, "data")[0]
        assert group.prompt.text == player.encode(asked).prompt.text
        end = spec.tokenizer.decode([last_id])
        calls = read_calls(called.text, prefix, TOOLS, spec.tokenizer, end)
        assert calls == [ToolCall("find", ARGUMENTS)]
        shown = ObservationEncoder(player).encode_results(
            asked, [ToolResult(["Trees."], "find")], last_id, 999
        )
        assert observation.ids.tolist() == shown.segment.ids.tolist()

        for turn in (prefix + called.text, shown.prefix + answered.text):
            assert turn.count("Hm.") == thinks
            opened = [(turn.count(a), turn.count(b)) for a, b in BLOCKS.items() if a in turn]
            assert opened in ([], [(1, 1)]), turn
