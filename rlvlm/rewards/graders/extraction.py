"""Finds where a text gives its final answer, without knowing what the right one is."""

import math
import re
from collections.abc import Mapping
from itertools import dropwhile
from typing import Any

from rlvlm.rewards.graders.prose import DENIAL, RETRACTION, SENTENCE_END, ends_in_doubt
from rlvlm.rewards.graders.turns import reply

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)", re.I | re.S)
_ANNOUNCEMENT = re.compile(
    r"(?i)(?:\b(?:answer\"?|correct (?:option|choice)) ?(?:(?:is|(?:would|should) be)\b ?:?|[:=])"
    rf"|(?<=\n)A:(?= ?-?\d.*\Z))\s*+(?!let\b)(.+?)(?={SENTENCE_END}|$)"
)
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|oops|sorry|wrong|incorrect|mistake|error|correction|I mean|no,"
    r"|(?:mis|re)(?:count|read|calc|check)|but\b|however|instead|final answer)"
)
_CLOSING = re.compile(r"(?i)^(?:[}$*]|\s*(?:\\[)\]]|\$\$|</answer>))*")
_NEGATED_BOX = re.compile(r"(?:(?:not|n't)(?: be| equal(?: to)?)? |(?<!\w)[-−])[$(\\]*boxed\{$")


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
    return _standing(text, _marks(text))


def _marks(text: str) -> list[tuple[int, int]]:
    spans = boxed(text) + [tag.span(1) for tag in _TAG.finditer(text) if not boxed(tag[1])]
    # `####` marks an answer only on the last lines, since elsewhere it starts a Markdown heading.
    for line in reversed(list(re.finditer(r"\S.*", text))):
        if "####" not in line[0] or boxed(line[0]) or "<answer>" in line[0]:
            break
        spans.append((line.start() + line[0].index("####") + 4, line.end()))
    return sorted((start, end) for start, end in spans if text[start:end].strip())


def announced(text: str) -> list[str]:
    """The sentence that follows each "the answer is" or "Answer:", or a closing "A:"."""
    # "Maybe the answer is 3" announces nothing, but after an answer it offers a second one.
    found = dropwhile(lambda m: ends_in_doubt(text[: m.start()]), _ANNOUNCEMENT.finditer(text))
    return _standing(text, [match.span(1) for match in found])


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
    if isinstance(label, float) and math.isclose(label, round(label, 12), rel_tol=1e-15):
        label = round(label, 12)  # The rounding noise in 0.1 + 0.2 is not part of the answer.
    text = reply(str(label)).strip() or str(label).strip()
    start, end = (_marks(text) or [(0, len(text))])[-1]
    return [text[start:end].strip()] if text else []


def _standing(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """The distinct answers that no later correction replaces. A withdrawn last one is ""."""
    answers: list[str] = []
    previous = 0
    for start, end in spans:
        gap, previous = text[previous:start], end
        if _CORRECTION.search(gap) and not ends_in_doubt(gap):
            answers.clear()
        answers.append("" if _NEGATED_BOX.search(gap[-30:]) else text[start:end].strip())
    after = _CLOSING.sub("", text[previous : previous + 80])
    is_withdrawn = answers and (DENIAL.match(after) or RETRACTION.search(after))
    return [""] if is_withdrawn else list(dict.fromkeys(answers))
