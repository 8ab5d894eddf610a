"""Reads the value, choice, verdict or phrase that a piece of tidied prose commits to.

These functions never see the right answer, so listing more candidates can never earn more.
"""

import functools
import re

from rlvlm.rewards.extraction import HEDGE, sentences
from rlvlm.rewards.maths import plain
from rlvlm.rewards.values import VALUE, Value, read

_DENIAL = (
    r"(?i)(?:\b(?:not|never|than|least|most|up to|over|under|except)|n't|不是|[大小]于)"
    r"(?: be| option)? ?\(?$"
)
_CONCLUSION = (
    r"(?i)\b(?:so|therefore|thus|hence|total (?:of|is)|(?:mak|giv|leav)(?:es|ing)|equals)\b"
    r"|, (?:there (?:are|is)|we (?:get|have))\b"
    r"|\b(?:sum|difference|product|area|value) of .{1,60}? is\b"
)
# What can introduce a value. After other words, as in "May 5", it is only a piece of the answer.
_LEAD = (
    rf"{_CONCLUSION}|^\W*$|[:,\n是为有共得约案于]|\b(?:is|are|was|were|be|ha[sd]|have|i|we|s?he|it|s"
    r"|the\w{0,2}|a[nt]?|[io]n|by|after|total|answer|result|count|number|sum|about|around|approx"
    r"|only|just|still|indeed|usd|\w{3,}ly)\b"
)
_NOTHING = r"(?i)^none\b|\b(?:are|is|see|has|contains) (?:no|none)\b(?! way| idea| answer)"
_NUMBERING = r"(?im)\b(?:step|figure) \d+\b:?|^\d{1,2}[.)] (?=[a-z]{2}.*\n)"
# A count, and then a remark that was cut off: "There are 3 circles. They differ, with 1".
_CUT_REMARK = re.compile(
    r"(There (?:are|is) [^.]*\.(?:[^\d.]*\.)*+)\s*(?:The|They|Each) "
    r"(?:(?!\b(?:or|not|actually|so|total)\b|\b(?:is|are|be) \S*\d)[^.!?])*"
)
# An option's letter. "A" and "I" are plain words before any word but or, and, is and because.
_LETTER = re.compile(
    r"(?<![\w\\'°-])(?:[B-HJ]|[AI](?! (?!(?:or|and|is|because)\b)[a-z]))(?![\w'+#^-])"
    r"|(?<=\()[a-j](?=\))"
)
_VERDICT = r"(?:yes|no(?! (?!or\b|and\b|i\b|it\b|the|because)\w)|(?:not )?(?:true|false))\b"
# A verdict stands apart, unlike the words in "Yes Minister", "No. 5" and "half true".
_STATED_VERDICT = (
    rf"(?:^|[^\w .] ?|\b(?:is|are|be|so|say|think|s) ){_VERDICT}"
    r"(?:$|(?!\. ?\d) ?[^\w '-]| (?:-|(?:i|it|there|because|since|as|the)\b))"
)


@functools.lru_cache(maxsize=64)
def stated_values(text: str) -> list[Value]:
    """The values in the last sentence that has any, less the steps that lead up to them."""
    text = cut[1] if (cut := _CUT_REMARK.fullmatch(text)) else re.sub(_NUMBERING, "it", text)
    stated = [part for part in sentences(text) if any(map(read, VALUE.finditer(part)))]
    if not stated and re.search(_NOTHING, text):
        stated = ["0"]
    before, sentence = ["", "", *stated][-2:]
    earlier, found = _values(before), _values(sentence)
    if found and not found[0].unit and _is_piece(sentence):
        return []
    if HEDGE.search(sentence):
        return found
    concluded = _values(re.split(_CONCLUSION, sentence)[-1]) or found
    if results := [value for value in concluded if "=" in value.text]:
        return results[-1:]
    if before and re.sub(r"[\W\d]", "", before) == re.sub(r"[\W\d]", "", sentence):
        return earlier + found  # "There are 3. There are 4." is two guesses.
    for total, *parts in filter(None, (found, earlier + found)):  # "3 circles: 2 red and 1 blue"
        adds_up = plain(total.formula) == sum(plain(part.formula) or 0 for part in parts)
        if adds_up and len(parts) > 1 and " and " in sentence and concluded == found:
            return [total]
    return concluded


def _is_piece(text: str) -> bool:
    """Whether the text is a few words that end in its value, and no sentence that states it."""
    match = next(match for match in VALUE.finditer(text) if read(match))
    lead, rest = text[: match.start()], text[match.end(1) :]
    # With a full stop, two words can already be a sentence: "Tom earns 11."
    is_short = len(lead.split()) <= {"": 3, ".": 1}.get(rest, 0)
    return is_short and "=" not in text and not re.search(_LEAD, lead)


def _values(sentence: str) -> list[Value]:
    return list(filter(None, map(read, _undenied(VALUE, sentence))))


def _undenied(pattern: re.Pattern, text: str) -> list[re.Match]:
    return [m for m in pattern.finditer(text) if not re.search(_DENIAL, text[: m.start()][-30:])]


@functools.lru_cache(maxsize=64)
def letters(text: str) -> set[str]:
    """The options that the text picks: those it opens with, or else those it closes with."""
    if match := re.fullmatch(r"[(\[{\"']*([a-zA-Z])[)\]}\"'.:。]*", text):
        return {match[1].upper()}
    parts = sentences(re.sub(r"\b(?:point|angle|vertex|triangle|circle|line|side) [A-Z]", "", text))
    picks = [{match[0].upper() for match in _undenied(_LETTER, part)} for part in parts]
    # "B. 40" or "(B) 40" picks B. Several such sentences copy out the options, and pick them all.
    heads = [p for s, p in zip(parts, picks, strict=True) if re.match(r"\(?[A-J](?:[.):]|$)", s)]
    if heads and (_LETTER.match(parts[0].lstrip("(")) or len(heads) > 1):
        return set().union(*heads, picks[-1] if len(heads) == 1 else ())
    return next((pick for pick in reversed(picks) if pick), set())


@functools.lru_cache(maxsize=64)
def verdicts(text: str) -> set[bool]:
    """The text's verdicts, with True for yes."""
    stated = any(re.search(_STATED_VERDICT, part.lower()) for part in sentences(text))
    found = re.findall(rf"\b{_VERDICT}", text.lower()) if stated else []
    return {word in ("yes", "true", "not false") for word in found}


def has_candidate(text: str) -> bool:
    """Whether the text holds a value, a letter or a verdict, or is a withdrawn answer."""
    return not text or any(find(text) for find in (_values, stated_values, letters, verdicts))


@functools.lru_cache(maxsize=64)
def phrases(text: str) -> set[str]:
    """The forms in which the text's answer may match a label: "It is a cat." also gives "cat"."""
    parts = sentences(text)
    found = {words(text)}
    if len(parts) > 1 and len(parts[0].split()) <= 3:
        if all(len(part.split()) > 3 for part in parts[1:]):
            found.add(words(parts[0]))  # A short answer, and then its explanation.
    elif parts and not re.search(r"\b(?:or|not)\b|n't", parts[-1], re.I):
        pieces = re.split(r"\b(?:is|are|was|were|shows|says|reads|[Ii]t's)\b:?", parts[-1])
        if len(pieces) <= 2 and not any(part.startswith(pieces[0]) for part in parts[:-1]):
            found.add(words(pieces[-1]))
    return found


def words(text: str) -> str:
    """The text's words, numbers and symbols, without case, punctuation or a leading article."""
    bare = re.sub(r"^\W*(?:an?|the) (?=\w)|(?<=[a-z])-(?=[a-z]{2})", " ", text.casefold())
    found = re.findall(r"\.?\d[\d.:]*(?<![.:])[!'\"]*|[^\W\d]+|[^\s.,;:!?'\"“”‘’。、()]", bare)
    return " ".join(found) or text.strip()
