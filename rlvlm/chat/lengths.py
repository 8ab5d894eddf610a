"""Tells that a text is too long without tokenising it whole, which could exhaust memory."""

from functools import cached_property
from typing import Any

_SLICE = 1 << 16
#: The most tokens that a cut between two slices is taken to add.
_CUT_TOKENS = 16


class Lengths:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def cannot_fit(self, characters: int, tokens: int) -> bool:
        """Whether so many characters are over so many tokens, whatever they are."""
        return characters > tokens and characters > tokens * self._longest_token

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Tokenises a long text in slices, and stops as soon as they are over."""
        if len(text) <= _SLICE:
            return False
        counted = 0
        for start in range(0, len(text), _SLICE):
            ids = self._tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False)
            counted += len(ids) - _CUT_TOKENS
            if counted > tokens:
                return True
        return False

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))
