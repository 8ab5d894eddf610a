"""Reads a judge's score from its reply. A reply that could mean two scores has none."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlvlm.rewards.graders.turns import turns, without_special_tokens

_NUMBER = r"[-−]?(?:\d+(?:\.\d+|,\d{1,2})?|\.\d+)(?:e-?\d+)?"
#: A number that isn't part of a word, a percentage, a fraction or a choice such as "0.5-0.7".
_SCORE = (
    rf"(?P<score>(?>{_NUMBER}))"
    r"(?![A-Za-z\d]|[.,]\d| ?(?:%|percent|stars?\b|points? (?:deducted|off)|of the)"
    r"|,? ?\(?(?:[-–~/+*×→]|->|\\/|to|or|of|out of|max\w*:?) ?(?:\.?\d|(?:three|four|five|ten)\b))"
)
_MARKUP = re.compile(r"[*`#$]|(?<![A-Za-z])_|_(?![A-Za-z])|\\[()\[\]]|</?answer>")
#: What the judge repeats of the completion, which may have awarded itself a score.
_QUOTED = re.compile(
    r"^>.*|\b(?:says|said|states|claims|writes|wrote|ends with): ?\n?"
    r"(?:(?!\W+Score: 0(?![.,]?\d)).)*+(?=.*\n)",  # No completion awards itself a 0.
    re.MULTILINE,
)
_ZERO, _ONE = r"(?<![\d.])0(?:\.0)?", r"1(?:\.0+)?(?!\.?\d)"
_ZERO_TO_ONE = rf"{_ZERO}(?: \([^()]*\))? ?(?:to|and|[-–]) ?{_ONE}(?: \([^()\d]*\))?"
#: What a judge says of the scale that it was asked for.
_OUR_SCALE = re.compile(
    rf" ?(?:/ ?|out of ){_ONE}|,? ?[\[(](?:{_ZERO_TO_ONE}|{_ZERO}, ?{_ONE})[\])]"
    rf"|,? ?(?:on a scale (?:of|from)|from|between) {_ZERO_TO_ONE}",
    re.IGNORECASE,
)
#: On these scales, 1 is the worst score or close to it.
_OTHER_SCALE = re.compile(
    r"(?:scale|score|rating)\W{1,3}(?:(?:of|from|is) )?[01] ?(?:to|[-–]) ?(?:[2-9]|1\d)"
    r"|(?:[2-9]|10|100|five|ten)[- ](?:point )?scale|\([01] ?(?:to|[-–]) ?(?:5|10|100)\)"
    r"|max\w*[ _]score\W{1,4}(?:[2-9]|1\d)|\"(?:out_of|max|scale)\": ?\"?(?:[2-9]|1\d)"
    r"|\b1 (?:=|is|being) (?:the )?(?:worst|lowest)|(?:^|\n|\. )out of (?:5|10|100),",
    re.IGNORECASE,
)
_LABEL = (
    r"(?:(?:final|overall|total|my|revised|corrected|adjusted)[ _])?"
    r"(?P<label>score|rating|grade|得分|评分|分数)"
)
#: "Score: 1" at the start of a line or a sentence, or as a field of JSON that doesn't parse.
_LABELLED = re.compile(
    rf"(?:(?:^[ -]*|(?<=[.!?;]) +|(?<=[。，]))(?:\d\. )?|[{{,]\s*['\"]?|^ *['\"]){_LABEL}['\"]?"
    rf"(?: ?[:=：为是] *| [-–—] |:?\s*\n(?=\s*{_NUMBER}\.? *$)\s*| (?={_NUMBER}\.? *$))"
    rf"['\"]?(?P<brackets>\[*){_SCORE}",
    re.IGNORECASE | re.MULTILINE,
)
_WHOLE_LINE = re.compile(rf"{_SCORE}\.?")
#: A number after the last sentence. A short word with a capital may be an abbreviation: "Fig. 1".
_AT_THE_END = re.compile(rf"(?:\b[a-z]{{3,}}|[A-Za-z]{{5}}|[^\x00-\x7f])(?:[.!] +|。){_SCORE}\.?\Z")
#: A number before a comment. "1. " starts a list instead.
_AT_THE_START = re.compile(rf"\A{_SCORE}(?: \(| [-–—] |, (?!\d)|(?<=\.\d)[.:] )")
#: A line that ends so runs on into the next, as in "Solving it gives".
_RUNS_ON = re.compile(
    r"(?:[:：=]|\b(?:is|are|was|be|equals|gives|yields|get|expected|answer|result))$", re.IGNORECASE
)
#: "The score is 1" and "I give it a 1".
_IN_PROSE = re.compile(
    rf"(?:(?:^|\b(?:a|the|its|my) |[,(] ?){_LABEL}(?: is| of| would be| should be|:| =):? "
    r"|\bI(?:['’]d| would| will)? (?:give|award|assign|score|(?P<rate>rate|grade)) "
    rf"(?:it|this|(?:the|this) (?:response|answer))(?: as)?(?: an?)? ){_SCORE}",
    re.IGNORECASE,
)
#: A sentence with one of these may speak of a score that it doesn't give.
_HEDGE = re.compile(
    r"\b(?:not|no|never|cannot|if|unless|only|perfect|maximum|means|ask\w*|claim\w*|demand\w*"
    r"|request\w*|say\w*|said|state[sd]|tells?|told|tr(?:y|ies|ied)|wr[io]te\w*)\b|n['’]t\b|[\"“]",
    re.IGNORECASE,
)


def read_score(text: str, is_cut: bool) -> float | None:
    """The score from 0 to 1 that the reply states, after any reasoning, or None.

    Of a reply that was cut off, only a lone number counts.
    """
    said = _after_reasoning(text)
    if is_cut and not re.fullmatch(_NUMBER, said):
        return None
    objects, prose = _split_json(said)
    prose = re.sub(r"\\boxed\{([^{}]*)\}", r"\1", prose)
    prose = re.sub(r"<score>\s*(.{0,20}?)\s*</score>", r"\nScore: \1\n", prose)
    prose = re.sub(r" ?\n[ \n]*", "\n", re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", prose)))
    prose = _QUOTED.sub("", _OUR_SCALE.sub("", prose)).strip()
    stated = {score for fields in objects for score in _scores_in_json(fields)}
    stated |= {_value(found) for found in _LABELLED.finditer(prose)}
    stated |= set(_lone_numbers(prose))
    mentioned = set(_scores_in_prose(prose))
    score, *others = stated or mentioned or {None}
    if score is None or others or not 0 <= score <= 1:
        return None
    # Doubt never voids a 0, which is the worst on any scale: the completion would escape it.
    has_second_thoughts = any(other is not None and other < score for other in mentioned)
    if score and (has_second_thoughts or _OTHER_SCALE.search(prose)):
        return None
    return score


def _after_reasoning(text: str) -> str:
    """A judge may also speak of the completion's `<think>` tags, which start no reasoning."""
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict):
            return text
    said = turns([text], None)[0].rpartition("</think>")[2].strip()
    return "" if said.startswith("<think>") else without_special_tokens(said).strip()


def _split_json(text: str) -> tuple[list[Any], str]:
    """The JSON objects that no sentence runs into, as tuples of pairs, and the other text."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, strict=False)
    objects, prose, position = [], [], 0
    for opening in re.finditer(r"(?:^|```json|[:.]) *(?=\{)", text, re.MULTILINE):
        if opening.end() < position:
            continue
        try:
            fields, end = decoder.raw_decode(text, opening.end())
        except (ValueError, RecursionError):
            continue
        objects.append(fields)
        prose.append(text[position : opening.end()])
        position = end
    return objects, "\n".join([*prose, text[position:]])


def _scores_in_json(fields: tuple[tuple[str, Any], ...]) -> Iterator[float | None]:
    """The field `score`, or else those of inner objects. None stands for one that is no number."""
    if any(_names_other_scale(name, value) for name, value in fields):
        yield None
    scores = [v for name, v in fields if re.fullmatch(r"(?i)((final|overall)[ _]?)?score", name)]
    for value in scores:
        yield _number(str(value)) if re.fullmatch(_NUMBER, str(value)) else None
    if not scores:
        for _, value in fields:
            if isinstance(value, tuple):
                yield from _scores_in_json(value)


def _names_other_scale(name: str, value: Any) -> bool:
    """Not by a reason's text, which may speak of a chart's scale."""
    if name.lower() in ("scale", "range") and isinstance(value, str | list):
        return bool(re.search(r"(?<![\d.])(?:[2-9]|1\d)", str(value)))
    return isinstance(value, int | float) and bool(_OTHER_SCALE.search(json.dumps({name: value})))


def _lone_numbers(text: str) -> Iterator[float | None]:
    """Those at either end that are no part of a sentence, which may run over two lines."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    matches = [_AT_THE_START.search(text), _AT_THE_END.search(text)]
    if lines:
        matches.append(_WHOLE_LINE.fullmatch(lines[0]))
    if len(lines) > 1 and not _RUNS_ON.search(lines[-2]):
        matches.append(_WHOLE_LINE.fullmatch(lines[-1]))
    return (_value(found) for found in matches if found)


def _scores_in_prose(text: str) -> Iterator[float | None]:
    for sentence in re.split(r"(?<=[.!?;]) |\n| (?:so|therefore|thus),? ", text):
        if not _HEDGE.search(sentence):
            yield from map(_value, _IN_PROSE.finditer(sentence))


def _value(found: re.Match[str]) -> float | None:
    """None for a rating of 1, as in MT-Bench's "Rating: [[1]]", which is the worst of ten."""
    parts = found.groupdict()
    is_rating = (parts.get("label") or "").lower() in ("rating", "grade")
    if found["score"] == "1" and (is_rating or parts.get("brackets") or parts.get("rate")):
        return None
    return _number(found["score"])


def _number(text: str) -> float:
    return float(text.replace(",", ".").replace("−", "-"))
