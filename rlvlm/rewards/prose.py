"""Reads the one value, choice, verdict or phrase that a piece of prose commits to.

These functions never see the right answer, so listing more candidates can never earn more.
"""

import re

from rlvlm.rewards.extraction import sentences
from rlvlm.rewards.values import Value, values, with_digits

_HEDGE = re.compile(r"\b(?:or|either|between|maybe|perhaps|possibly)\b|^ ?(?:to|,|and|;)? ?$", re.I)
_DENIAL = re.compile(
    r"(?:\bnot|n't|\bnever|\bthan|\bat least|\bat most|[<>≤≥≠±])(?: be| option| equal to)? ?\(?$",
    re.I,
)
_OPEN_ENDED = re.compile(r" ?or (?:more|less|fewer|so)\b", re.I)
_CONCLUSION = re.compile(
    r"=|\b(?:so|therefore|thus|hence|total(?: of| is)|making|makes"
    r"|gives|giving|equals|leaves|leaving)\b"
    r"|, (?:there (?:are|is)|we (?:get|have))\b"
    r"|\b(?:sum|difference|product|area|value) of .{1,60}? is\b",
    re.I,
)
_NOTHING = re.compile(r"^none\b|\b(?:are|is|see|has|contains) (?:no|none)\b", re.I)
# An option's letter. "A" and "I" are plain words before any word but or, and, is and because.
_LETTER = re.compile(
    r"(?<![\w\\'-])(?:[B-HJ]|[AI](?! (?!(?:or|and|is|because)\b)[a-z]))(?![\w'-])"
    r"|(?<=\()[a-j](?=\))"
)
_POINT = re.compile(r"(?:\b(?:point|angle|vertex|triangle|circle|line|side)|∠) ?[A-Z]\b")


def value(text: str) -> Value | None:
    """The value in the last sentence that has any."""
    stated = [(s, found) for s in sentences(with_digits(text)) if (found := values(s))]
    if not stated:
        return values("0")[0] if _NOTHING.search(text) else None
    sentence, found = stated[-1]
    if len(stated) > 1:
        before, earlier = stated[-2]
        if _shape(before) == _shape(sentence) and _differ(earlier + found) and "=" not in sentence:
            return None  # "There are 3. There are 4." is two guesses.
        if len(earlier) == 1 and _is_breakdown(sentence, earlier[0], found):
            return earlier[0]
        if len(stated) == 2 and len(earlier) == 1 and _trails_off(before, sentence):
            return value(before)
    found = [v for v in found if not _DENIAL.search(sentence[max(0, v.start - 30) : v.start])]
    if not found or _OPEN_ENDED.match(sentence, found[-1].end):
        return None
    if _differ(found):
        if _is_breakdown(sentence, found[0], found[1:]) and not _hedges(sentence, found):
            return found[0]
        if re.search(r"\bor\b", sentence, re.I):
            return None
        cues = [m.end() for m in _CONCLUSION.finditer(sentence) if m.end() < found[-1].end]
        found = [v for v in found if v.end > max(cues, default=0)]
        if _differ(found) and (not cues or _hedges(sentence, found) or "=" not in sentence):
            return None
        if re.search(r"\b([a-z]) ?=.*\b\1 ?=", sentence) and re.search(r",|\band\b", sentence):
            return None  # "x = 3, x = 4" is two answers.
    return found[0]


def letters(text: str) -> set[str]:
    """The options that the text picks: those it opens with, or else those it closes with."""
    if match := re.fullmatch(r"\W*([a-zA-Z])\W*", text):
        return {match[1].upper()}
    parts = sentences(_POINT.sub("it", text))
    picks = [
        {m[0].upper() for m in _LETTER.finditer(s) if not _DENIAL.search(s[: m.start()][-30:])}
        for s in parts
    ]
    # "B. 40" or "(B) 40" picks B. Several such sentences copy out the options, and pick them all.
    heads = [p for s, p in zip(parts, picks, strict=True) if re.match(r"\(?[A-J](?:[.):]|$)", s)]
    if heads and (_LETTER.match(parts[0].lstrip("(")) or len(heads) > 1):
        return set().union(*heads, picks[-1] if len(parts) > len(heads) and len(heads) == 1 else ())
    return next((pick for pick in reversed(picks) if pick), set())


def verdicts(text: str) -> set[bool]:
    """The text's verdicts, with True for yes. The "no" in "no circles" is not a verdict."""
    found = re.findall(
        r"\b(?:not (?:true|false)|yes|true|false|no(?! (?!(?:or|and|yes|it|there)\b)[a-z]))\b",
        text.lower(),
    )
    return {word in ("yes", "true", "not false") for word in found}


def phrases(text: str) -> set[str]:
    """The forms in which the text's answer may match a label: "It is a cat." also gives "cat"."""
    parts = sentences(text)
    found = {words(text)}
    if len(parts) > 1 and len(parts[0].split()) <= 3:
        if all(len(part.split()) > 3 for part in parts[1:]):
            found.add(words(parts[0]))  # A short answer, and then its explanation.
    elif parts and not re.search(r"\b(?:or|not)\b|n't", parts[-1], re.I):
        pieces = re.split(r"\b(?:is|are|was|were|shows|says|reads|[Ii]t's)\b:?", parts[-1])
        openings = [part for part in parts[:-1] if part.startswith(pieces[0])]
        if len(pieces) <= 2 and not openings:
            found.add(words(pieces[-1]))
    return found


def words(text: str) -> str:
    """The text without case, punctuation or a leading article, and with numbers as digits."""
    found = re.findall(r"\w+(?:\+\+|#)?", with_digits(text).casefold())
    if len(found) > 1 and found[0] in ("a", "an", "the"):
        del found[0]
    return " ".join(found) or text.strip()


def _shape(sentence: str) -> str:
    return re.sub(r"[\W\d]+", "", sentence.lower())


def _differ(found: list[Value]) -> bool:
    return len({v.text if v.number is None else v.number for v in found}) > 1


def _hedges(sentence: str, found: list[Value]) -> bool:
    gaps = (sentence[a.end : b.start] for a, b in zip(found, found[1:], strict=False))
    return any(_HEDGE.search(gap) for gap in gaps)


def _trails_off(count: str, remark: str) -> bool:
    """Whether a cut-off remark follows a count: "There are 3 circles. They differ, with 1"."""
    return (
        count.lower().startswith(("there are ", "there is "))
        and remark.startswith(("The ", "They ", "Each "))
        and remark[-1] not in ".!?"
        and not _CONCLUSION.search(remark)
        and not re.search(r"\b(?:or|not|actually)\b|\b(?:is|are|be) \S*\d", remark)
    )


def _is_breakdown(sentence: str, total: Value, parts: list[Value]) -> bool:
    """Whether `parts` add up to `total`, as in "3 circles: 2 red and 1 blue"."""
    return (
        len(parts) > 1
        and " and " in sentence
        and not _hedges(sentence, parts)
        and not _CONCLUSION.search(sentence)
        and total.number == sum(part.number or 0 for part in parts)
    )
