"""Renders a row with the model's chat template, and makes sure that the template lost nothing."""

import re
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import _get_template_variables

from rlvlm.data.extras import unread
from rlvlm.data.rows import Row
from rlvlm.data.settings import DataSettings
from rlvlm.errors import BadRow, UserError
from rlvlm.models.spec import ModelSpec

Messages = list[dict[str, Any]]

_OPEN_BLOCK = re.compile(r"<think>\s*\Z")
#: How a template that expects strings prints a list of parts.
_PRINTED_PARTS = "{'type': '"
_OURS = {"messages", "add_generation_prompt", "continue_final_message", "tokenize", "chat_template"}


class ChatTemplate:
    def __init__(self, spec: ModelSpec, settings: DataSettings) -> None:
        self.spec, self.settings = spec, settings
        template = spec.processor.chat_template or ""
        texts = template.values() if isinstance(template, dict) else [template]
        try:
            self.variables = {name for text in texts for name in _get_template_variables(text)}
        except TemplateSyntaxError as error:
            place = "model.chat_template" if spec.settings.chat_template else "The chat template"
            raise UserError(f"{place} isn't valid Jinja: line {error.lineno}: {error}") from None
        if unknown := sorted(settings.template_kwargs.keys() - (self.variables - _OURS)):
            known = self.variables - _OURS - {"raise_exception", *spec.tokenizer.special_tokens_map}
            raise UserError(
                f"data.template_kwargs.{unknown[0]} would do nothing: the chat template's options "
                f"are {', '.join(sorted(known)) or 'none'}."
            )

    def render(self, row: Row) -> tuple[str, str]:
        """The prompt, and its end that belongs to the reply: an open `<think>`, and any prefill."""
        options = self.settings.template_kwargs | row.template_options
        last = row.messages[-1]
        own = last["content"][0]["text"] if last["role"] == "assistant" else ""
        messages, text = self._first_fitting(row.messages, options)
        self._require_whole(row.messages, messages, options, text)
        if own:  # Templates trim a turn's text.
            text, prefill = text.rstrip().removesuffix(own.strip()), text[len(text.rstrip()) :]
            prefill = own.strip() + prefill
        else:
            prefill = self.settings.prefill or ""
        opened = match[0] if (match := _OPEN_BLOCK.search(text[-100:])) else ""
        if opened and not own:
            prefill = re.sub(r"^\s*<think>\s*", "", prefill)
        return text + prefill, opened + prefill

    def _first_fitting(self, turns: Messages, options: dict[str, Any]) -> tuple[Messages, str]:
        """Templates take typed parts in every turn, in those with media, or in none."""
        has_media = [any(part["type"] != "text" for part in turn["content"]) for turn in turns]
        forms = [[True] * len(turns), has_media, [False] * len(turns)]
        if self.spec.processor is self.spec.tokenizer or not self.spec.processor.chat_template:
            del forms[:2]
        refusal = None
        for typed in forms:
            messages = [t if keep else self._flat(t) for t, keep in zip(turns, typed, strict=True)]
            try:
                text = self._apply(messages, options)
            except BadRow as error:
                refusal = refusal or error
                continue
            if not any(typed) or text.count(_PRINTED_PARTS) <= self._quoted(turns, options):
                return messages, text
        raise refusal or BadRow("the model's chat template refuses it")

    def _quoted(self, turns: Messages, options: dict[str, Any]) -> int:
        texts = [part.get("text", "") for turn in turns for part in turn["content"]]
        return "".join([*texts, str(options)]).count(_PRINTED_PARTS)

    def _require_whole(
        self, turns: Messages, messages: Messages, options: dict[str, Any], text: str
    ) -> None:
        """A template may rewrite a turn, so one is lost only if changing it changes nothing."""
        for index, turn in enumerate(turns):
            if all(part.get("text", "").strip() in text for part in turn["content"]):
                continue
            for place, part in enumerate(turn["content"]):
                if part["type"] == "text" and part["text"].strip() not in text:
                    parts = [*turn["content"]]
                    parts[place] = part | {"text": part["text"] + "?"}
                    probe = turn | {"content": parts}
                    probe = (
                        self._flat(probe) if isinstance(messages[index]["content"], str) else probe
                    )
                    if (
                        self._apply([*messages[:index], probe, *messages[index + 1 :]], options)
                        == text
                    ):
                        raise BadRow(
                            f"the model's chat template leaves out its {turn['role']} text"
                        )
        if options.get("tools") and self._apply(messages, options | {"tools": None}) == text:
            raise unread("tools", "the model's chat template leaves out its tools")

    def _apply(self, messages: Messages, options: dict[str, Any]) -> str:
        processor, goes_on = self.spec.processor, messages[-1]["role"] == "assistant"
        if not processor.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        options = options | {
            "add_generation_prompt": not goes_on,
            "continue_final_message": goes_on,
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
        placeholder = self.spec.adapter.placeholder
        texts = (
            p["text"] if p["type"] == "text" else placeholder(p["type"]) for p in turn["content"]
        )
        return turn | {"content": "".join(texts)}
