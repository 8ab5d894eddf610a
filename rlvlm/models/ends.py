"""The tokens that end a turn: those that a model's files state, and its chat template's."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

#: In a saved generation config, the ids of `eos_token_id` that only `rollout.stop` made ends. They
#: are part of a completion's text, such as `</answer>`, so a later run must not take them as ends.
STOP_IDS = "rlvlm_stop_token_ids"
_QUESTION, _REPLY = "RlvlmQuestion7f3a", "RlvlmReply7f3a"


@dataclass(frozen=True)
class SharedEnds:
    """How a teacher scores a student that may end its turn with another token.

    Whichever end the student sampled, the teacher reads its own, and gives it the probability of
    ending at all. Otherwise it would teach the student never to stop.
    """

    #: The ids at which each model stops, but for those that only end a tool call.
    student: tuple[int, ...]
    teacher: tuple[int, ...]
    #: The one that the teacher reads.
    usual: int

    def for_teacher(self, token: int) -> int:
        return self.usual if token in self.student else token


def as_ids(value: int | list[int] | None) -> list[int]:
    """`eos_token_id` may be one id, several or none."""
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)


def stated_ends(generation_config: Any, config: Any, tokenizer: Any) -> set[int]:
    """The generation config's, or the model config's if that has none, and the tokenizer's."""
    ends = set(as_ids(generation_config.eos_token_id))
    if not ends:
        for part in (config, config.get_text_config()):
            ends.update(as_ids(getattr(part, "eos_token_id", None)))
        ends &= set(tokenizer.added_tokens_decoder)  # A config class's default may be any word.
    ends -= set(getattr(generation_config, STOP_IDS, ()))
    return ends | set(as_ids(tokenizer.eos_token_id))


def template_end(tokenizer: Any, stated: set[int]) -> int | None:
    """The token with which the chat template ends an assistant's turn, such as `<|im_end|>`."""
    if not tokenizer.chat_template:
        return None
    added = tokenizer.added_tokens_decoder
    at_the_end = _ids_after_a_reply(tokenizer, ["user", "assistant"])
    before_a_question = _ids_after_a_reply(tokenizer, ["user", "assistant", "user"])
    closing = [token for token in at_the_end if token in added]
    if not closing:  # In GLM's template, the token that ends a turn is the one that opens the next.
        closing = [token for token in before_a_question[:1] if token in added]
    # Phi's template also ends the whole conversation, with a token that no other turn ends in.
    closing = [token for token in closing if token in before_a_question] or closing
    for preferred in (stated, {token for token in closing if added[token].special}):
        closing = [token for token in closing if token in preferred] or closing
    return closing[0] if closing else None


def stop_ids(tokenizer: Any, stop: Sequence[str]) -> list[int]:
    """The ids of those stop strings that are a single token."""
    encoded = (tokenizer.encode(text, add_special_tokens=False) for text in stop)
    return sorted({ids[0] for ids in encoded if len(ids) == 1})


def _ids_after_a_reply(tokenizer: Any, roles: list[str]) -> list[int]:
    """Up to the next question, without white space. A template takes strings or lists of parts."""
    texts = [_REPLY if role == "assistant" else _QUESTION for role in roles]
    for contents in (texts, [[{"type": "text", "text": text}] for text in texts]):
        turns = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        with suppress(Exception):  # The template is the model's own code. A row reports its errors.
            _, found, after = tokenizer.apply_chat_template(turns, tokenize=False).partition(_REPLY)
            if found:
                ids = tokenizer.encode(after.partition(_QUESTION)[0], add_special_tokens=False)
                return [token for token in ids if tokenizer.decode([token]).strip()]
    return []
