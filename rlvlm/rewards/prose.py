"""Finds what tidied prose states, as opposed to what it mentions, denies, guesses or asks.

These functions never see the right answer, so listing more candidates can never earn more.
"""

import re
from collections.abc import Callable

from rlvlm.rewards.extraction import DOUBT, SENTENCE_END, WITHDRAWAL

_REFUSAL = re.compile(
    r"(?i)\bI can(?: ?not|'t)(?! (?:see|find) an?y?\b)|\b(?:unable|unsure|unclear|uncertain|unknown"
    r"|insufficient|no (?:idea|image|answer|information|way|telling))\b|无法"
    r"|(?:not|n't|impossible|hard|difficult|too \w+)(?: (?:to|be|able|possible|\w+ly))* "
    r"(?:tell|know|say|determined?|answer|measure|sure|certain|enough (?:information|data))\b"
)
_ASIDE = re.compile(
    r"(?<=\S)(?:,? (?:because|since|as (?:it|the|shown|seen))|, (?:and )?not) (?:[^.\n]|\.\d)*"
    r"|(?<=[a-z]s)[:.] \d+(?: [a-z]+){1,2} and \d+(?: (?!left)[a-z]+){1,2}\.?$"  # 2 red and 1 blue
    r"|(?<=\n)\d{1,2}[.)] (?=[A-Za-z])|^1[.)] (?=.*\n+2[.)])|, with 1$"  # Numbering; a cut end.
)
_COPULA = r"\b(?:is|are|was|were|be|shows|says|reads|(?:[Ii]t|[Tt]hat|[Tt]here)'s)\b"
_CONCLUSION = r"(?i:\b(?:so|therefore|thus|hence|total|altogether|result|number of)\b,?)"
# What introduces an answer: the sentence's start, a colon, a conclusion or a verb ("earns").
_LEAD = re.compile(
    rf"(?i)(?:(?P<start>^)|[:是为有共得案选]|{_CONCLUSION}|{_COPULA}|\b(?:ha[sd]|have|see|count|find"
    r"|found|g[eo]t|say|think|choose|pick|select|go with|made|paid|sold|bought|took|spent|slept|hay"
    r"|(?:will|would|can|must|needs to) \w+|(?<= )(?!this|exceeds)[a-z]{2,}(?:[^su\W]s|ed|s to)))"
    r"(?: ?\b(?:about|around|approx|just|still|usd|a total of|equal to|at|by|in|\w+ly))*[^\w,;]*$"
)
# What may follow an answer that opens its sentence: "3 red circles", or "3 is the answer".
_AFTER_OPENING = re.compile(
    rf"[.,:!]|(?!.*{_COPULA})(?: ?[^\W\d]+){{0,3}}(?: ?[^\w ]|$| (?:in|on|per|each|every)\b)"
    r"|(?: \w+){0,3} (?:is|are) (?:(?:the )?(?:answer|correct|right)|visible|shown|present|in)\b"
)
_DOUBT_AFTER = re.compile(r".*\?|\)? (?:is|are)(?:n't| not| wrong| incorrect| too)")
_REMAINDER = re.compile(r"(?: (?!the)\w+){0,2} (?:left|remain\w*)\W*$")  # "3 are left."
_MENTION = re.compile(r"(?i)\b(?:the|these|those|figure|step) $")


def stated(text: str, candidate: re.Pattern, keep: Callable = bool) -> list[re.Match]:
    """The stated candidate and all that follow it. A conclusion replaces the steps before it."""
    found: list[re.Match] = []
    for sentence in _statements(text):
        for match in filter(keep, candidate.finditer(sentence)):
            before, after = sentence[: match.start()][-100:], sentence[match.end(1) :]
            if _MENTION.search(before):
                continue
            is_result = "=" in match[1] or _REMAINDER.match(after)
            lead = _LEAD.search(before)
            is_led = lead and (lead["start"] is None or _AFTER_OPENING.match(after))
            is_doubted = DOUBT.search(before) or _DOUBT_AFTER.match(after)
            is_stated = (is_result or is_led) and not is_doubted
            if is_stated and (is_result or re.search(rf"{_CONCLUSION}\D*$", before)):
                found = [match]
            elif is_stated or found:
                found.append(match)
    return found


def phrase(text: str) -> str:
    """The "cat" of "It is a cat.", or of "Cat. It has whiskers." Empty if there is none."""
    *earlier, last = _statements(text) or [""]
    if earlier and len(earlier[0].split()) <= 3 and not re.search(_COPULA, earlier[0]):
        return earlier[0] if all(len(part.split()) > 3 for part in [*earlier[1:], last]) else ""
    subject, *rest = re.split(f"{_COPULA}:?", last)
    is_second_guess = any(part.startswith(subject) for part in earlier)
    is_stated = len(rest) == 1 and not (is_second_guess or DOUBT.search(subject) or "?" in last)
    return rest[0].strip() if is_stated else ""


def _statements(text: str) -> list[str]:
    """The sentences, without their asides. A text that declines to answer has none."""
    if _REFUSAL.search(text) or WITHDRAWAL.search(text):
        return []
    return [part.strip() for part in re.split(SENTENCE_END, _ASIDE.sub("", text)) if part.strip()]
