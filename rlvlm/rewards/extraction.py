"""Finds where a text gives its final answer, without knowing what the right one is."""

import re

HEDGE = re.compile(r"\b(?:or|either|between|maybe|perhaps|possibly|alternatively|might)\b", re.I)
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\[{}]|[{}]")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)", re.I | re.S)
# The marks in "5! ways", "No. 5" and "E. coli" end no sentence, nor does one before "or".
_SENTENCE_END = (
    r"(?-i:\n|(?<=[.!?。])(?<![\d)]!)(?<!\b[A-Z]\.)(?<!\b(?:No|Dr|Mr|St|Mt)\.)"
    r"(?<!\b[a-z]\.(?= [a-z])) |(?<=\bNo\.) (?!\d)|(?<=\b[A-Z]\.) (?=[A-Z]\w*,? \w+ \w))"
    r"(?!(?i:or|maybe|perhaps|possibly|alternatively|it (?:could|might|may))\b)"
)
_LEAD_IN = r"\b(?:answer|correct (?:option|choice)) ?(?:(?:is|(?:would|should) be)\b ?:?|[:=])"
_ANNOUNCEMENT = re.compile(
    rf"(?:{_LEAD_IN}|\nA:(?=[^\n]*\Z))\s*+((?:(?!{_SENTENCE_END}|{_LEAD_IN}).)*)",
    re.I | re.S,
)
_CORRECTION = re.compile(
    r"(?i)\b(?:wait|actually|oops|sorry|wrong|incorrect|not (?:right|correct)|mistake|error|no,"
    r"|(?:mis|re)(?:count|read|calc|check|consider)|correction|I mean|scratch|second thought"
    r"|but\b|however|instead|hmm|final answer)"
)
# What changes a box's value from outside, or offers another: "-\boxed{3}" or "\boxed{3} or 4".
_BESIDE_BOX = re.compile(r"(?<!\w)([-−])\\boxed|\}\$?(?:([/^]\d)| or \$?(-?\d[\d.,/%]*))")
_WITHDRAWAL = re.compile(r".{0,20}\b(?:that|this)(?:'s| is) (?:wrong|incorrect|not right)", re.I)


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
    return _standing(text, [match.span(1) for match in _ANNOUNCEMENT.finditer(text)])


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in re.split(_SENTENCE_END, text) if sentence.strip()]


def _standing(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """The distinct answers that no later correction replaces. A withdrawn last one is ""."""
    answers: list[str] = []
    previous = 0
    for start, end in spans:
        if answer := text[start:end].strip():
            gap, previous = text[previous:start], end
            if _CORRECTION.search(gap) and not HEDGE.search(sentences(gap)[-1]):
                answers.clear()
            answers.append(answer)
    return [""] if answers and _WITHDRAWAL.match(text, previous) else list(dict.fromkeys(answers))
