"""Finds where a text gives its final answer, without knowing what the right one is."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from itertools import dropwhile
from typing import Any

from rlvlm.rewards.turns import reply

#: After one of these words, the rest of a clause is not something that the writer claims.
DOUBT = re.compile(
    r"(?i)(?:\b(?:not|cannot|never|no(?= \w)|nobody|n?or|either|maybe|perhaps|possibly|might|could"
    r"|(?-i:may)|hardly|unlikely|wrong|incorrect|false that|doubt|if|whether|unless|what|let"
    r"|assum\w+|suppose|I need|asks?|mentions|involves|requires)\b|n't|[不没]|可能)"
    r"(?:(?!\b(?:so|but|then|and there)\b)[^,;:.!?。\n]|\.\d)*\Z"
)
#: What takes an answer back, if it comes after it: "That is wrong", "or not" or "No, it is 4".
WITHDRAWAL = re.compile(
    r"(?i)(?:(?<!^no, )\b(?:that|this)|^(?:\S* ){0,3}which|^\}\$?)(?:'s| is) (?:wrong|incorrect"
    r"|not (?:right|correct))|^\}\$?\?|\bor (?:maybe|perhaps|not|something)"
    r"|\bat (?:most|least)\W*$|(?:^|[.,!])\s(?:(?:no|wait|sorry|oops|actually|I mean)\b\W*){1,3}"
    r"(?:(?:it's|it is|it should be|make that) (?:\d|\w+\W*$)|(?-i:\d+|[A-J])\W*$)"
)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)", re.I | re.S)
# The marks in "5! ways", "No. 5" and "E. coli" end no sentence, nor does one before "or".
SENTENCE_END = (
    r"(?-i:\n|(?<=[.!?。])(?<![\d)]!)(?<!\b[A-Z]\.)(?<!\b(?:No|Dr|Mr|St|Mt)\.)"
    r"(?<!\b[a-z]\.(?= [a-z])) |(?<=\bNo\.) (?!\d)|(?<=\b[A-Z]\.) (?=[A-Z]\w*,? \w+ \w))"
    r"(?!(?i:or|maybe|perhaps|possibly|alternatively|it (?:could|might|may))\b)"
)
_LEAD_IN = r"\b(?:answer\"?|correct (?:option|choice)) ?(?:(?:is|(?:would|should) be)\b ?:?|[:=])"
_ANNOUNCEMENT = re.compile(
    rf"(?:{_LEAD_IN}|\nA:(?= ?-?\d[^\n]*\Z))\s*+(?!let\b)((?:(?!{SENTENCE_END}|{_LEAD_IN}).)*)",
    re.I | re.S,
)
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|oops|sorry|wrong|incorrect|not (?:right|correct)|mistake|error|no,"
    r"|(?:mis|re)(?:count|read|calc|check|consider)|correction|I mean|scratch|second thought"
    r"|but\b|however|instead|hmm|final answer)"
)
# What changes a box's value from outside, or offers another: "-\boxed{3}" or "\boxed{3} or 4".
_BESIDE_BOX = re.compile(r"(?<!\w)([-−])\\boxed|\}\$?(?:([/^]\d)|,? or \$?(-?\d[\d.,/%]*|[A-J]\b))")
_DENIED_BOX = re.compile(r"(?:\bnot|n't)(?: be)? [$\\(]*boxed\{$")


def boxed(text: str) -> list[tuple[int, int]]:
    r"""Where the contents of each innermost, closed `\boxed{...}` start and end."""
    opened: list[int] = []  # Where each open box's contents start, and -1 for a plain brace.
    found: list[tuple[int, int]] = []
    for match in _BOX_OR_BRACE.finditer(text):
        if match[0] == "}":
            if opened and (start := opened.pop()) > (found[-1][0] if found else -1):
                found.append((start, match.start()))
        elif match[0] not in (r"\{", r"\}"):
            opened.append(-1 if match[0] == "{" else match.end())
    return found


def marked(text: str) -> list[str]:
    """The answers in boxes, in `<answer>` tags, or after a closing `####`."""
    spans = boxed(text) + [tag.span(1) for tag in _TAG.finditer(text) if not boxed(tag[1])]
    edges = {edge for start, end in spans for edge in (start - len(r"-\boxed{"), end)}
    spans += [m.span(m.lastindex or 0) for m in _BESIDE_BOX.finditer(text) if m.start() in edges]
    # `####` marks an answer only on the last lines, since elsewhere it starts a Markdown heading.
    for line in reversed(list(re.finditer(r"\S.*", text))):
        if "####" not in line[0] or boxed(line[0]) or "<answer>" in line[0]:
            break
        spans.append((line.start() + line[0].index("####") + 4, line.end()))
    return _standing(text, sorted(spans))


def announced(text: str) -> list[str]:
    """The sentence that follows each "the answer is" or "Answer:", or a closing "A:"."""
    found = _ANNOUNCEMENT.finditer(text)
    # "Maybe the answer is 3" announces nothing, but after an answer it offers a second one.
    claimed = dropwhile(lambda match: DOUBT.search(text[: match.start()][-100:]), found)
    return _standing(text, [match.span(1) for match in claimed])


def label_texts(label: Any) -> list[str]:
    """The accepted answers in a row's label, each of which may be marked in a worked solution."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if label is None or (isinstance(label, float) and math.isnan(label)):
        return []
    if isinstance(label, Mapping):
        raise TypeError(f"built-in rewards can't grade against {label!r:.80}; write a function")
    if isinstance(label, list | tuple) and (
        len(label) < 2 or all(isinstance(x, str) for x in label)
    ):
        return [text for one in label for text in label_texts(one)]
    if isinstance(label, float):  # The rounding noise in 0.1 + 0.2 is not part of the answer.
        noisy = math.isclose(label, round(label, 12), rel_tol=1e-15)
        label = f"{Decimal(repr(round(label, 12) if noisy else label)):f}"
    text = reply(str(label)).strip() or str(label).strip()
    return (marked(text) or [text])[-1:] if text else []


def _standing(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """The distinct answers that no later correction replaces. A withdrawn last one is ""."""
    answers: list[str] = []
    previous = 0
    for start, end in spans:
        answer = text[start:end].strip()
        if answer and not _DENIED_BOX.search(text, max(0, start - 20), start):
            gap, previous = text[previous:start], end
            if _CORRECTION.search(gap) and not DOUBT.search(gap[-100:]):
                answers.clear()
            answers.append(answer)
    is_withdrawn = answers and WITHDRAWAL.search(text[previous : previous + 50])
    return [""] if is_withdrawn else list(dict.fromkeys(answers))
