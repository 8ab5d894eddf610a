"""Finds the part of a reply in which the model says what it does."""

import re
from collections.abc import Iterable

from rlvlm.chat.reasoning import MARKS

_MARKED = (
    re.compile(r"<(?:answer|action)>(.*?)(?:</(?:answer|action)>|\Z)", re.IGNORECASE | re.DOTALL),
    re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}"),
)
#: Only at the start of a line, an item or a sentence, or as a key, since "the last action: left"
#: chooses nothing. What follows it is a fenced block, or else the rest of a line.
_LABELLED = re.compile(
    r"""(?:^[ \t]*(?:[->•]|\d+\))?|[.!?,{]|\b(?:final|next|my|chosen|selected))[ \t*#"']*"""
    r"""(?:action|answer)[*"']*\s*:[\s*]*(?=(```(?s:.*?)(?:```|\Z))|(.+))""",
    re.IGNORECASE | re.MULTILINE,
)


def after_reasoning(reply: str) -> str:
    """Empty if the reasoning never ends, as when the turn ran out of tokens."""
    for marks in MARKS:
        reply = reply.rpartition(marks.closing)[2].partition(marks.opening)[0]
    return reply


def named_in(reply: str, names: Iterable[str]) -> list[str]:
    """The names that a reply chooses, whatever their case and punctuation.

    What it marks as its answer counts. Without a mark, a last line or sentence that is just a name
    counts, and otherwise the whole reply. So "Left is a hole. Down." chooses one name, and "left or
    down" two.
    """
    text = after_reasoning(reply)
    by_words = {words_of(name): name for name in names}
    if not by_words:
        return []
    for pattern in _MARKED:
        if marked := pattern.findall(text):
            return _mentioned(" , ".join(marked), by_words)
    if labelled := _LABELLED.findall(text):
        parts = (block or _first_choice(line, by_words) for block, line in labelled)
        return _mentioned(" , ".join(parts), by_words)
    sentences = [words for part in re.split(r"\n|[.!?:]\s", text) if (words := words_of(part))]
    # A list of names, one to a line, is several actions rather than reasoning.
    if sentences and [words for words in sentences if words in by_words] == sentences[-1:]:
        return [by_words[sentences[-1]]]
    return _mentioned(text, by_words)


def words_of(text: str) -> str:
    """`Turn_Left!` is `turn left`. A number keeps its sign and its decimals."""
    words = re.findall(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|[^\W_]+|[,;]", text.casefold())
    return " ".join(words).strip(",; ")


def _first_choice(line: str, by_words: dict[str, str]) -> str:
    """Its first sentence that has a name. In "left. That is right.", the rest is a comment."""
    sentences = re.split(r"[.!?]\s", line)
    return next((sentence for sentence in sentences if _mentioned(sentence, by_words)), "")


def _mentioned(text: str, by_words: dict[str, str]) -> list[str]:
    """Longer names match first, so that "up left" isn't also "up" and "left"."""
    either = "|".join(map(re.escape, sorted(by_words, key=len, reverse=True)))
    found = re.findall(rf"(?<!\S)(?:{either})(?!\S)", words_of(text))
    return [by_words[words] for words in dict.fromkeys(found)]
