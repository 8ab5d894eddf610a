"""Renders a row with the model's chat template, and makes sure that the template lost nothing."""

import re
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import _get_template_variables

from rlvlm.chat.calls import ToolCall, read_calls
from rlvlm.chat.reasoning import marks_of, open_block
from rlvlm.chat.tool_turns import Messages, describing, forms_of, text_part
from rlvlm.data.cells import unpacked, without_nulls
from rlvlm.data.extras import find_extras, unread
from rlvlm.data.rows import Row
from rlvlm.data.tool_calls import read_tools, without_padding
from rlvlm.env.catalogue import Catalogue, env_name
from rlvlm.errors import BadRow, UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings.data import DataSettings

#: How a template that expects strings prints a list of parts.
_PRINTED_PARTS = "{'type': '"
MARK = "RlvlmMark7f3a"
_ANCHOR = "RlvlmAnchor7f3a."
_QUESTION = "Go on."
_ASKED = {"role": "user", "content": [text_part(_QUESTION)]}
_SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_OURS = {"messages", "add_generation_prompt", "continue_final_message", "tokenize", "chat_template"}


class ChatTemplate:
    def __init__(
        self,
        spec: ModelSpec,
        settings: DataSettings,
        catalogue: Catalogue | None = None,
        supervised: bool = False,
    ) -> None:
        self.spec, self.settings, self.catalogue = spec, settings, catalogue
        template = spec.processor.chat_template or ""
        texts = template.values() if isinstance(template, dict) else [template]
        # Many templates print any role, though the model never saw one called tool.
        self.knows_results = any(re.search(r"""["']tool["']""", text) for text in texts)
        #: What its model puts around its reasoning.
        self.marks = marks_of("".join(texts))
        try:
            self.variables = {name for text in texts for name in _get_template_variables(text)}
        except TemplateSyntaxError as error:
            place = "model.chat_template" if spec.settings.chat_template else "The chat template"
            raise UserError(f"{place} isn't valid Jinja: line {error.lineno}: {error}") from None
        if unknown := sorted(settings.template_kwargs.keys() - self.option_names):
            known = self.option_names - {"raise_exception", *spec.tokenizer.special_tokens_map}
            raise UserError(
                f"data.template_kwargs.{unknown[0]} would do nothing: the chat template's options "
                f"are {', '.join(sorted(known)) or 'none'}."
            )
        #: Whether tools and calls are written the template's own way. An episode must be able to
        #: read that form, and so must a later one if this run teaches it.
        self.uses_native_calls = True
        if supervised or any(kind.tools or kind.is_agent for kind in (catalogue or {}).values()):
            is_described = getattr(spec.tokenizer, "response_template", None)
            has_tags = any("<tool_call>" in text for text in texts)
            self.uses_native_calls = (
                bool(is_described or has_tags) and self._native_call_can_be_read()
            )

    @property
    def option_names(self) -> set[str]:
        """The variables that a user may set."""
        return self.variables - _OURS

    @cached_property
    def end_tokens(self) -> list[str]:
        return [*filter(None, self.spec.tokenizer.convert_ids_to_tokens(self.spec.end_ids))]

    def _native_call_can_be_read(self) -> bool:
        """Has the template write a call, and reads it as an episode would."""
        function: dict[str, Any] = {"name": "probe", "arguments": {"text": MARK}}
        call = {"id": "0" * 9, "type": "function", "function": function}
        turn = {"role": "assistant", "content": [text_part("")], "tool_calls": [call]}
        try:
            whole = self._render_first_accepted([_ASKED, turn], {"continue_final_message": False})
        except BadRow:
            return False
        reply = whole.rpartition(_QUESTION)[2]
        calls = read_calls(reply, "", [{"function": function}], self.spec.tokenizer)
        return calls == [ToolCall(**function)]

    def options(self, row: Row) -> dict[str, Any]:
        """What the template gets beside the turns. The row's own come before the run's."""
        extras = find_extras(row.columns, self.settings.ignore)
        if not isinstance(row_kwargs := unpacked(extras.get("chat_template_kwargs", {})), dict):
            raise unread(
                "chat_template_kwargs", f"chat_template_kwargs is {row_kwargs!r:.60}, not a dict"
            )
        if unknown := sorted(without_nulls(row_kwargs).keys() - self.option_names):
            raise unread("chat_template_kwargs", f"the chat template has no option {unknown[0]}")
        options = self.settings.template_kwargs | without_nulls(row_kwargs)
        if (switch := extras.get("enable_thinking")) is not None:
            if (thinks := _SWITCH.get(str(switch).lower().removesuffix(".0"))) is None:
                raise unread("enable_thinking", f"enable_thinking is {switch!r}, not true or false")
            options["enable_thinking"] = thinks
        if row.agent_options is not None:
            return options | row.agent_options
        if tools := read_tools(extras.get("tools")):
            options["tools"] = tools
        if self.catalogue and (kind := self.catalogue[env_name(self.catalogue, row.columns)]).tools:
            named = ((t.get("function", t).get("name"), t) for t in options.get("tools", ()))
            options["tools"] = kind.tools + [t for name, t in named if name not in kind.tool_names]
        return options

    def render(self, row: Row) -> tuple[str, str]:
        """The prompt, and its end that belongs to the reply: an open `<think>`, and any prefill."""
        options, prefill = self.options(row), self.settings.prefill or ""
        turns = [without_padding(turn, options.get("tools", [])) for turn in row.messages]
        if turns[-1]["role"] == "assistant":
            prefill = turns[-1]["content"][0]["text"]
            # Templates put an empty block before a turn whose own block is still open.
            if not prefill.lstrip().startswith("<think>") or "</think>" in prefill:
                text = self._render_first_accepted(turns, options)
                start = text.rfind(prefill.strip())  # The template may have trimmed it.
                return text, open_block(text[:start]) + text[start:]
            turns = turns[:-1]
        text = self._render_first_accepted(turns, options)
        if opened := open_block(text):
            prefill = re.sub(rf"^\s*(<think>|{re.escape(opened.strip())})\s*", "", prefill)
        return text + prefill, opened + prefill

    def continuation(self, row: Row, turns: Messages) -> str:
        """What the template writes from the end of an assistant's text to its next reply's start.

        It comes from a dummy conversation, since templates rewrite a real one's earlier turns.
        """
        dummy_turn: dict[str, Any] = {"role": "assistant", "content": [text_part(MARK)]}
        results = [turn for turn in turns if turn["role"] == "tool"]
        for index, turn in enumerate(results):  # Some templates look up each result's call.
            turn["tool_call_id"] = f"{index:09}"
            function = {"name": turn["name"], "arguments": {"text": MARK}}
            call = {"id": turn["tool_call_id"], "type": "function", "function": function}
            dummy_turn.setdefault("tool_calls", []).append(call)
        if results:
            dummy_turn["content"] = [text_part("")]
        dummy = [_ASKED, dummy_turn, *turns]
        options = self.options(row)
        if not turns:  # One reply follows another, where a context has dropped all between them.
            options |= {"continue_final_message": False, "add_generation_prompt": True}
        before, _, after = self._render_first_accepted(dummy, options).partition(MARK)
        if not (before and after):
            raise BadRow("the model's chat template leaves out the assistant's earlier turns")
        if not results:
            return after
        # Skip the rest of the dummy calls, since the policy has written its own. Each call holds
        # one MARK, and `partition` has taken the first.
        ends = map(re.escape, self.end_tokens)
        after = after.split(MARK, len(results) - 1)[-1]
        if found := re.search("|".join([*ends, r"(?<=</tool_call>)"]), after):
            return after[found.start() :]
        raise BadRow("the model's chat template ends a tool call with none of its end tokens")

    def finished(self, row: Row, turn: dict[str, Any] | None) -> str:
        """A dummy question with this whole reply, or with None only its prompt."""
        turns = [_ASKED, turn] if turn else [_ASKED]
        return self._render_first_accepted(
            turns, self.options(row) | {"continue_final_message": False}
        )

    def before_and_after(
        self, row: Row, turn: dict[str, Any], follows_result: bool, is_answered: bool
    ) -> tuple[str, str]:
        """A dummy conversation's end, before this reply and once it has gone on past the reply.

        Both start at the message before it, a tool's or a user's. Results come after it, and if it
        `is_answered` a user's message. Templates write a reply otherwise in each of those places.
        """

        def with_results(reply: dict[str, Any], text: str, first_id: int) -> Messages:
            listed = enumerate(reply.get("tool_calls", []), first_id)
            calls = [call | {"id": f"{number:09}"} for number, call in listed]
            results = [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"]}
                | {"content": [text_part(text)]}
                for call in calls
            ]
            return [reply | {"tool_calls": calls} if calls else reply, *results]

        before: Messages = [_ASKED | {"content": [text_part(_ANCHOR)]}]
        if follows_result:
            call = {"type": "function", "function": {"name": "probe", "arguments": {}}}
            called = {"role": "assistant", "content": [text_part("")], "tool_calls": [call]}
            before = [_ASKED, *with_results(called, _ANCHOR, 0)]
        after = with_results(turn, MARK, 1)
        if is_answered or len(after) == 1:
            after.append(_ASKED | {"content": [text_part(MARK)]})
        options = self.options(row)
        short, long = (self._render_first_accepted(t, options) for t in (before, before + after))
        return short[short.find(_ANCHOR) :], long[long.find(_ANCHOR) :]

    def _render_first_accepted(self, turns: Messages, options: dict[str, Any]) -> str:
        """Renders the turns in the template's own form for tools, or else in plainer forms."""
        tries = [(form, options) for form in forms_of(turns, self.knows_results)]
        tries = tries if self.uses_native_calls else tries[-1:]
        if tools := options.get("tools"):
            without = {key: value for key, value in options.items() if key != "tools"}
            described = [
                (with_tools, without) for form, _ in tries for with_tools in describing(form, tools)
            ]
            takes_tools = self.uses_native_calls and "tools" in self.variables
            tries = tries + described if takes_tools else described
        for attempt in tries[:-1]:
            with suppress(BadRow):
                return self._typed_or_flat(*attempt)
        return self._typed_or_flat(*tries[-1])

    def _typed_or_flat(self, turns: Messages, options: dict[str, Any]) -> str:
        """Tries `content` as typed parts in every turn, then in those with media, then as text."""
        has_media = [any(part["type"] != "text" for part in turn["content"]) for turn in turns]
        forms = [[True] * len(turns), has_media, [False] * len(turns)]
        if self.spec.processor is self.spec.tokenizer or not self.spec.processor.chat_template:
            del forms[:2]
        for typed in forms[:-1]:
            with suppress(BadRow):
                return self._render_checked(turns, typed, options)
        return self._render_checked(turns, forms[-1], options)

    def _render_checked(self, turns: Messages, typed: list[bool], options: dict[str, Any]) -> str:
        """Renders the turns, and raises BadRow if the template drops a part of them.

        A template may rewrite text, so a part counts as dropped only if editing it has no effect.
        """

        def rendered(turns: Messages, **changes: Any) -> str:
            messages = [t if keep else self._flat(t) for t, keep in zip(turns, typed, strict=True)]
            # Beside a call, Qwen3-VL's template gives even an empty part a line.
            blank = [
                bool(m.get("tool_calls")) and m["content"] == [text_part("")] for m in messages
            ]
            messages = [
                m | {"content": []} if b else m for m, b in zip(messages, blank, strict=True)
            ]
            return self._apply(messages, options | changes)

        parts = [part for turn in turns for part in turn["content"]]
        text = rendered(turns)
        written = "\n".join([str(options), *(p.get("text") or self._mark(p) for p in parts)])

        @cache
        def may_be_missing(sought: str) -> bool:
            """By count, since another part may have the same placeholder or the same words."""
            times = written.count(sought) if sought else 0
            return sought not in text or (times > 1 and text.count(sought) < times)

        for i, turn in enumerate(turns):
            for j, call in enumerate(calls := turn.get("tool_calls", [])):
                renamed = call | {"function": call["function"] | {"name": MARK}}
                probe = turn | {"tool_calls": [*calls[:j], renamed, *calls[j + 1 :]]}
                if rendered([*turns[:i], probe, *turns[i + 1 :]]) == text:
                    raise BadRow("the model's chat template leaves out its tool calls")
            for j, part in enumerate(turn["content"]):
                if may_be_missing(part.get("text", "").strip() or self._mark(part)):
                    other = {"type": "text", "text": part["text"] + "?" if "text" in part else ""}
                    probe = turn | {
                        "content": [*turn["content"][:j], other, *turn["content"][j + 1 :]]
                    }
                    if rendered([*turns[:i], probe, *turns[i + 1 :]]) == text:
                        lost = f"its {turn['role']} {part['type']}"
                        raise BadRow(f"the model's chat template leaves out {lost}")
        if any(typed) and text.count(_PRINTED_PARTS) > written.count(_PRINTED_PARTS):
            raise BadRow("the model's chat template takes only text")
        if options.get("tools") and rendered(turns, tools=None) == text:
            raise BadRow("the model's chat template leaves out its tools")
        return text

    def _mark(self, part: dict[str, Any]) -> str:
        return "" if part["type"] == "text" else self.spec.adapter.placeholder(part["type"])

    def _apply(self, messages: Messages, options: dict[str, Any]) -> str:
        processor, goes_on = self.spec.processor, messages[-1]["role"] == "assistant"
        if not processor.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        options = {
            "continue_final_message": goes_on,
            "add_generation_prompt": not goes_on,
            **options,
            "tokenize": False,
            # By name, or SmolVLM2 would take a template of its own for video.
            "chat_template": self.spec.settings.chat_template,
        }
        typed = any(isinstance(message["content"], list) for message in messages)
        try:
            return (processor if typed else self.spec.tokenizer).apply_chat_template(
                messages, **options
            )
        except Exception as error:  # The template is the model's own code.
            raise BadRow(f"the model's chat template refuses it: {error}") from error

    def _flat(self, turn: dict[str, Any]) -> dict[str, Any]:
        return turn | {"content": "".join(p.get("text") or self._mark(p) for p in turn["content"])}
