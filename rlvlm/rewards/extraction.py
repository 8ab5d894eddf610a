"""Finds where a text gives its final answer, without knowing what the right one is."""

import re

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z|(?=<answer>))", re.I | re.S)
_ANNOUNCEMENT = re.compile(
    r"\b(?:answer|correct (?:option|choice))\s?(?:(?:is|would be|should be)\b\s?:?|[:=])\s*", re.I
)
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n")
# A sentence that opens like this offers an alternative to the one before.
_ALTERNATIVE = re.compile(
    r"(?:or|maybe|perhaps|possibly|alternatively|it (?:could|might|may))\b", re.I
)


def without_reasoning(text: str) -> str:
    """Drops reasoning, which tries out answers. An open `<think>` stays if it marks an answer."""
    text = text.rpartition("</think>")[2]
    return text if "<think>" not in text or marked(text) else ""


def boxed(text: str) -> list[str]:
    r"""The contents of each innermost, closed `\boxed{...}`."""
    opened: list[int] = []  # Where each open box's contents start, and -1 for a plain brace.
    found, last_start = [], -1
    for match in _BOX_OR_BRACE.finditer(text):
        if match[0] == "}":
            if opened and (start := opened.pop()) > last_start:
                found.append(text[start : match.start()])
                last_start = start
        elif match[0] not in (r"\{", r"\}"):
            opened.append(-1 if match[0] == "{" else match.end())
    return found


def marked(text: str) -> list[str]:
    """Every answer in a box, in `<answer>` tags, or after a closing `####`."""
    found = boxed(text) + [tag for tag in _TAG.findall(text) if not boxed(tag)]
    # `####` marks an answer only on the last lines, since elsewhere it starts a Markdown heading.
    for line in reversed([line for line in text.splitlines() if line.strip()]):
        if "####" not in line or boxed(line) or "<answer>" in line:
            break
        found += line.split("####")[1:]
    return [answer.strip() for answer in found if answer.strip()]


def announced(text: str) -> list[str]:
    """What follows each "the answer is" or "Answer:", or a closing "A:"."""
    found = [sentences(rest)[:1] for rest in _ANNOUNCEMENT.split(text)[1:]]
    last_line = text.rstrip().rpartition("\n")[2]
    if last_line.startswith("A:") and "\n" in text.strip():
        found.append([last_line[2:].strip()])
    return [answer for first in found for answer in first]


def sentences(text: str) -> list[str]:
    found: list[str] = []
    for sentence in filter(None, map(str.strip, _SENTENCE_END.split(text))):
        if found and _ALTERNATIVE.match(sentence):
            found[-1] += f" or {sentence}"
        else:
            found.append(sentence)
    return found
