"""Compares an answer with a label as the kind of thing that the label is."""

import re

from rlvlm.rewards.graders import prose
from rlvlm.rewards.graders.maths import unspaced
from rlvlm.rewards.graders.values import VALUE, Value, read, same_value

# 007 and 02134 are codes, but 042 is a number, padded as AIME's answers are.
_NAME_OR_CODE = re.compile(r"00\d*|0\d{3,}|[A-Z][a-zA-Z]*-?\d\w*|\d+(?:[DKG]|st|nd|rd|th)")
# A verdict stands apart, unlike the words in "Yes Minister" and "No. 5".
_VERDICT = re.compile(
    r"(?i)\b((yes|no|(?:not )?true|false)(?: it\b.*)?)(?!\. ?\d)(?=$| ?[^\w '-]| (?:-|or |and ))"
)
# The "a cat" in "It is a cat.", or a sentence of a word or two.
_PHRASE = re.compile(
    r"(?:\b(?:is|are|was|were|shows|says|reads|[Ii]t's):? |^(?=\w+(?: \w+)?\.?$))(.+)"
)
# "There are no cats" counts them, but "There is no data" refuses.
_ZERO = re.compile(
    r"(?i)^none\W*$|\b(?:is|are|see)(?= no \D*$)(?! no (?:\w+ )?(?:image|picture|photo|chart|figure"
    r"|diagram|video|question|answer|detail|data|information|context|indication|mention|problem))"
)
# "B", "(b)" or "Option B.", but not the A in "A cat".
_LETTER = re.compile(
    r"(?a)((?i:option |choice )?[(\[]?\b([A-Z]|(?<=\()[a-z](?=\))|^[a-z](?=[.)]|$))[)\]]?)"
    r"(?:(?<=[)\]])|(?=[.:,]|$| (?:[-(]|or |and |is (?:the )?(?:correct|right|best|answer))))"
    r"(?=(?: is .*|[.:,]| -)? ?((?:[^,]|, ?\d)*))"  # Group 3 is the rest of the clause.
    r"(?:[.:]? (?!(?i:or|and|so) )\S*[a-z\d] [A-Z]\.?$)?"  # Skips the A in "B. sample A".
)
_AFTER_LETTER = r"(?:[ ).:-]+|, which is |, (?![A-Z](?:[,.]|$)))"  # "A, B" may be two guesses.


def picks(text: str, options: dict[str, str]) -> set[str]:
    """The picked option's letter, and any others with the same text. Empty if it is unclear."""
    if (letter := text.strip("()[]{}\"'.:。")) in options:
        return {letter}
    written = {key: option.rstrip(".") for key, option in options.items() if option}
    if copied := {key for key in written if unspaced(written[key]) == unspaced(text.rstrip("."))}:
        return copied
    worded = [key for key in written if written[key].strip("()").upper() not in options]
    # "(B) sample A" and "sample A (B)" are just "(B)", whatever the option's text holds.
    for key, option in written.items():
        name, copy = re.escape(key), " ?".join(map(re.escape, option.replace(" ", "")))
        both = rf'\(?\b{name}{_AFTER_LETTER}[("]?{copy}(?:\.?[)"])?'
        if key in worded:
            both += rf"|{copy} \((?:option )?{name}\)"
        text = re.sub(rf"(?m)(?:{both})(?=$|\.(?!\d)|,? (?:is|because|which))", f"({key})", text)
    found = prose.stated(text, _LETTER, lambda match: match[2].upper() in options)
    equal = {key for key in worded if same(text, written[key])}
    if not found:
        return equal if len(equal) == 1 else set()
    letter, rest = found[0][2].upper(), found[0][3]
    # A few words after the letter must be its option's text, and more are an explanation.
    is_copy = letter in written and 0 < len(rest.split()) <= max(3, len(written[letter].split()))
    if is_copy and not same(rest, written[letter]):
        return set()
    # The B in "B. subtilis" names the option that has this text.
    equal |= {key for key in worded if found[0].string.startswith(written[key], found[0].start())}
    return {letter} if {match[2].upper() for match in found} | equal == {letter} else set()


def same(given: str, expected: str, tolerance: float = 0) -> bool:
    """Both texts are tidied. The label is a verdict, a value, or else a phrase."""
    if given.rstrip(".") == expected.rstrip("."):
        return True
    # A label such as "No, there are 3." is a conclusion, which must state a bare answer.
    is_sentence = len(expected.split()) > 2 and expected.endswith(".")
    read_bare = _VERDICT.match if _VERDICT.match(expected) else _value
    if is_sentence and " " not in given and read_bare(given):
        given, expected, tolerance = f"So {expected}", given, 0
    if re.fullmatch(r"(?i)(?:yes|no|true|false)[.!]?", expected):
        return _verdicts(given) == _verdicts(expected)
    if wanted := _value(expected):
        given = _ZERO.sub("are 0,", given)
        values = [value for match in prose.stated(given, VALUE, read) if (value := read(match))]
        return bool(values) and all(same_value(value, wanted, tolerance) for value in values)
    phrases = {_words(match[1]) for match in prose.stated(given, _PHRASE)}
    return {_words(expected)} in ({_words(given)}, phrases)


def _verdicts(text: str) -> set[bool]:
    return {match[2].lower() in ("yes", "true") for match in prose.stated(text, _VERDICT)}


def _value(label: str) -> Value | None:
    """The value in "x = 7", "7 cm" or "7 apples", but not in "007", "H2O", "3D" or "7 Samurai"."""
    match = VALUE.fullmatch(label.rstrip("."))
    if not match or _NAME_OR_CODE.fullmatch(match[1]):
        return None
    is_counted = re.fullmatch(r"(?: [a-z]+s| inch| min| rad| ?[一-鿿]+)?", match[2] or "")
    return read(match) if is_counted else None


def _words(text: str) -> str:
    """The words, numbers and symbols, without case, punctuation, "and" or a leading article."""
    text = re.sub(r"^\[(?![a-z], ?[a-z]\])(.*)\]\.?$", r"\1", text)  # A list, but no interval.
    bare = re.sub(r"^\W*(?:an?|the) (?=\w)|(?<=[a-z])-(?=[a-z]{2})| and ", " ", text.casefold())
    found = re.findall(r"\.?\d[\d.:]*(?<![.:])[!'\"]*|[^\W\d]+|[^\s.,;:!'\"“”‘’。、()]", bare)
    return " ".join(found) or text.strip()
