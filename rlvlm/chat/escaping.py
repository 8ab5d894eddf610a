"""Keeps a tool's text from being read as a special token or a media placeholder.

A seam is put inside each such token, and a copy of the processor reads the seam as an id of its
own, which is then dropped. The two halves are tokenised as the plain text that they are.
"""

import re
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cached_property
from typing import Any

from transformers import AddedToken

from rlvlm.chat.tool_turns import joined, text_part
from rlvlm.models.spec import ModelSpec

#: Letters and digits, which a template's `tojson` leaves alone.
SEAM = "RlvlmSeam7f3a"
#: Ordinary text, though SmolVLM, LLaVA and InternVL use them as placeholders.
_TAGS = ("<image>", "<video>")
#: Special tokens that mark reasoning or a call, as Gemma 4's do.
_IN_A_TURN = re.compile("think|channel|tool_call", re.IGNORECASE)


class Escaper:
    def __init__(self, spec: ModelSpec, markers: Iterable[str]) -> None:
        self._spec, self._markers = spec, markers

    def parts(self, parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [text_part(self.text(p["text"])) if "text" in p else p for p in joined(parts)]

    def text(self, text: str) -> str:
        return _with_seams(text, self._tokens)

    def reply(self, value: Any) -> Any:
        """For a sampled turn that is encoded afresh. The policy may have spelt any token."""
        ends = self._spec.tokenizer.convert_ids_to_tokens(self._spec.end_ids)
        return _mapped(value, lambda text: _with_seams(text, {*self._markers, *filter(None, ends)}))

    def from_agent(self, value: Any) -> Any:
        """For an agent's instructions and tools. They may name tokens such as `<think>`, as they
        would on any server, but none that ends a turn, begins one or stands for an image."""
        return _mapped(value, lambda text: _with_seams(text, self._structure))

    def tags(self, value: Any) -> Any:
        """For an assistant's turn, or a piece of it. Its other special tokens are its own."""
        tags = [tag for tag in _TAGS if tag in self._markers]
        return _mapped(value, lambda text: _with_seams(text, tags))

    @cached_property
    def processor(self) -> Any:
        processor = deepcopy(self._spec.processor)
        getattr(processor, "tokenizer", processor).add_tokens([AddedToken(SEAM, normalized=False)])
        return processor

    @cached_property
    def _structure(self) -> set[str]:
        tokenizer, template = self._spec.tokenizer, str(self._spec.processor.chat_template)
        special = (
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        )
        written = (token for token in special if token in template and not _IN_A_TURN.search(token))
        ends = tokenizer.convert_ids_to_tokens(self._spec.end_ids)
        return {*self._markers, *written, *filter(None, [*ends, tokenizer.bos_token]), SEAM}

    @cached_property
    def _tokens(self) -> set[str]:
        """Some tokenizers add runs of spaces as tokens, and those are plain text."""
        added = {*self._spec.tokenizer.get_added_vocab(), *self._markers, SEAM}
        return {token for token in added if len(token.strip(" \t\n▁")) > 1}


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    # JSON can hold half of a surrogate pair, on which tokenizers crash.
    return change(value.encode(errors="replace").decode()) if isinstance(value, str) else value


def _with_seams(text: str, tokens: Iterable[str]) -> str:
    if not (found := [re.escape(token) for token in tokens if token in text]):
        return text
    return re.sub(f"(?={'|'.join(found)})(.)", rf"\g<1>{SEAM}", text, flags=re.DOTALL)
