"""Finds what tidied prose states. It never sees the right answer, so more guesses earn no more."""

import re
from collections.abc import Callable

#: The marks in "5! ways", "No. 5" and "E. coli" end no sentence, but "B. It is red" holds two.
SENTENCE_END = (
    r"(?-i:\n|(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Dr|Mr|St|Mt)\.)(?<!No\.(?= \d)) (?=[A-Z\d(])"
    r"|(?<=\b[A-Z]\.) (?=[A-Z]\w*,? \w+ \w))"
)
_RETHINK = r"wait|actually|sorry|oops|maybe|perhaps|possibly|alternatively|I mean"
#: What takes an earlier answer back: "That is wrong", "or not", or another one, as in "No, 4".
RETRACTION = re.compile(
    r"(?i)(?<!^no, )\b(?:that|this)(?:'s| is) (?:wrong|incorrect|not (?:right|correct|it))"
    r"|\bor (?:maybe|perhaps|not)\b|\bat (?:most|least)\W*$|(?:^|[.!,]|(?=\n))\s+"
    rf"(?:(?:{_RETHINK}|or|no(?=,| wait| it)|it (?:could|might|may)(?: also)? be)[ ,.!]+)++"
    r"(?:it(?: is|'s| should be) |the answer is |there are )?\S+(?: \w+)?\s*(?:[.!?]|$)"
)
#: What denies, questions or changes the answer just before it.
DENIAL = re.compile(
    r"\)*(?:\?|[/^]\d|,? or \$?(?:-?\d|[A-J]\b)|, which is (?:wrong|incorrect)"
    r"| (?:is|are|seems)(?:n't| not| wrong| incorrect| unlikely| too))"
)
_DOUBT = re.compile(
    r"(?i)\b(?:not|cannot|never|no(?= \w)|nobody|or|maybe|perhaps|possibly|might|could|may|unlikely"
    r"|wrong|incorrect|doubt|if|whether|what|let|assume|suppose|(?-i:^[A-J]|Option .) is)\b|n't|不"
)
_REFUSAL = re.compile(
    r"(?i)\b(?:I can ?not|I can't|I need(?! to)|unable|unsure|unclear|unknown|insufficient"
    r"|no image|which is (?:wrong|incorrect)"
    r"|too \w+ to|to (?:tell|say)|^(?!yes|no\b)(?s:.*)\b(?:but|however).*(?: no|not|n't))\b"
    r"|(?:not?|n't)(?: \w+){0,2} (?:idea|way|know|sure|enough|given|determined?)\b"
    rf"|[.!]\s+(?!wait, let)(?:{_RETHINK}|it (?:could|might))\b"
)
# Reasons, the parts in "3 cars: 2 red and 1 blue", and a list's numbering are not answers.
_ASIDE = re.compile(
    r"(?<=\S)(?:,? because|,? since|, as|, not) (?:[^.,?\n]|\.\d)*"
    r"|(?<=s): \d+ [a-z][\w ,]* and \d+ [a-z ]+|(?<=\n)\d[.)] |^1[.)] (?=.*\n)"
)
# After these words, a number is a name or a bound: "the 2 towers", "row 2" or "more than 2".
_MENTION = re.compile(r"(?i)\b(?:the|step|figure|row|angle|than|over|under|exceeds?|most|least) $")
_CONCLUSION = re.compile(r"(?i)\b(?:so|therefore|thus|hence|total|altogether)\b\D*$")
# What introduces an answer in the middle of a sentence, such as "is about" or "I see".
_LEAD = re.compile(
    r"(?i)(?:[:是为共]|\b(?:so|therefore|thus|about|approximately|only|just|^in|is|are|was|were|be"
    r"|(?:it|that|there)'s|ha[sd]|have|think|choose|pick|select|go with|(?:equal|show|contain|read"
    r"|say|see|count|get|find|make|earn|cost|need|take)(?:s|ed|ing)?))"
    r"(?: equal to| in| \w+ly| the (?:digit|number|value))?[ ,:\"]*$"
)
# What may follow an answer that opens a sentence: "2 red cars.", but not "2 cars wait by a lake."
_SHORT = re.compile(r"(?<=\))|(?: ?[^\W\d]++){0,4}(?: ?[^\w ]|$)|[^.]*$")


def stated(text: str, candidate: re.Pattern, keep: Callable = bool) -> list[re.Match]:
    """All candidates, if the first is stated. A conclusion or an equation drops earlier ones."""
    found: list[re.Match] = []
    for sentence in _sentences(text):
        for match in filter(keep, candidate.finditer(sentence)):
            before = sentence[: match.start(1)][-100:]
            if _MENTION.search(before) and "=" not in match[1]:
                continue
            if _CONCLUSION.search(before) or "=" in match[1]:
                found.clear()
            found.append(match)
    return found if found and _is_stated(found[0]) else []


def _is_stated(match: re.Match) -> bool:
    sentence, end = match.string, match.end(1)
    before = sentence[: match.start(1)].strip('"')
    if ends_in_doubt(before) or DENIAL.match(sentence, end) or sentence.endswith("?"):
        return False
    # Any verb will do in a conclusion about a number: "So he runs 540 metres."
    is_result = "=" in match[1] or (_CONCLUSION.search(before) and re.search(r"\d", match[1]))
    return bool(is_result or (_LEAD.search(before) if before else _SHORT.match(sentence, end)))


def ends_in_doubt(text: str) -> bool:
    """Whether the last clause denies, guesses or supposes whatever comes next."""
    return bool(_DOUBT.search(re.split(r"[,;!?\n]|\.(?!\d)|\b(?:so|but)\b", text[-100:])[-1]))


def _sentences(text: str) -> list[str]:
    """The sentences without their asides. A refusal or a retraction has none."""
    if _REFUSAL.search(text) or RETRACTION.search(text):
        return []
    return [part.strip() for part in re.split(SENTENCE_END, _ASIDE.sub("", text)) if part.strip()]
