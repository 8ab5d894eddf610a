"""Compares an answer with a label as the kind of thing that the label is."""

import re
from string import ascii_uppercase

from rlvlm.rewards import prose
from rlvlm.rewards.maths import unspaced
from rlvlm.rewards.values import FILLER, VALUE, Value, read, same_value

# 007 and 02134 are codes, but 042 is a number, padded as AIME's answers are.
_NAME_OR_CODE = re.compile(r"00\d*|0\d{3,}|[A-Z][a-zA-Z]*-?\d\w*|\d+(?:[DKG]|st|nd|rd|th)")
_NOTHING = re.compile(
    r"(?i)^none\W*$|\b(are|is|see|has) (?:no|none)\b(?! way| image| info| answer)"
)
# A verdict stands apart, unlike the words in "Yes Minister", "No. 5" and "half true".
_VERDICT = re.compile(
    r"(?i)\b((yes|no|(?:not )?(?:true|false))(?: it\b.*)?)"
    r"(?=$|(?!\. ?\d) ?[^\w '-]| (?:-|or |and ))"
)
_BARE_LETTER = re.compile(r"(?i:option |choice )?[(\[{\"']*([a-zA-Z])[)\]}\"'.:。]*")
# "B", "(B)" or "B.", but not the A in "A cat" or in "(B) sample A". Then what follows the letter.
_LETTER = re.compile(
    r"((?i:option |choice )?\(?(?<![a-zA-Z0-9])([A-Z]|(?<=\()[a-z](?=\))|^[a-z](?=[.)]))"
    r"(?=[).:,。]|$| (?:[-(]|or |and |is (?:the )?(?:correct|right|answer|best))))"
    r"(?=\)?(?:[.:,]| -| is .*)? ?(.*))(?:[).:] (?!(?:or|and|so|maybe) )[a-z\d][\w.]* [A-Z]\b)?"
)


def picks(text: str, options: dict[str, str]) -> set[str]:
    """The picked option's letter, and any others with the same text. Empty if it is unclear."""
    if exact := _exactly(text, options):
        return exact
    text = re.sub(r"^(\d[^()]*) \((?:option )?([A-Z])\)\.?$", r"\2. \1", text)  # "40 (B)"
    if found := prose.stated(text, _LETTER):
        letter, rest = found[0][2].upper(), found[0][3]
        if rest and text.endswith(rest) and (exact := _exactly(f"{letter}. {rest}", options)):
            return exact
        own_text = options.get(letter, "")
        # A few words after the letter must be its option's text, and more are an explanation.
        is_copy = own_text and 0 < len(rest.split()) <= max(3, len(own_text.split()))
        named = {match[2].upper() for match in found} | _described(text, options)
        if named != {letter} or (is_copy and not same(rest, own_text)):
            return set()
        return named & options.keys()
    if re.search(r"^[A-J] is |[Oo]ption [A-J]\b", text):  # "A is 40" does not pick 40's option.
        return set()
    described = _exactly(prose.phrase(text), options) or _described(text, options)
    return described if len({options[key] for key in described}) == 1 else set()


def implied_options(label: str) -> dict[str, str]:
    """For a label such as "B" or "(B) 40" in a row without choices, but not for "E. coli"."""
    match = re.fullmatch(r"\(?([A-Z]|(?<=\()[a-z](?=\)))(?:[.):]\.?(?: (.*))?)?", label)
    if not match or re.fullmatch(r".\. (?:[A-Z]\..*|[^\W\d]\S*)", label):
        return {}
    return dict.fromkeys(ascii_uppercase, "") | {match[1].upper(): match[2] or ""}


def _exactly(text: str, options: dict[str, str]) -> set[str]:
    """For a letter, an option's text, or both. A letter is never another option's text."""
    letter = bare[1] if (bare := _BARE_LETTER.fullmatch(text)) else text
    if letter in options:
        return {letter}
    written = {key: unspaced(option).rstrip(".") for key, option in options.items() if option}
    copied = {key for key in written if written[key] == unspaced(text).rstrip(".")}
    if both := re.fullmatch(r"(?i)(?:option )?\(?([a-z])(?:\)\.?|[.:,]| -)?\s+(.*?)\.?", text):
        copies = unspaced(both[2]), unspaced(both[2].removeprefix("(").removesuffix(")"))
        letter = both[1] if written.get(both[1].upper()) in copies else text
    return copied or {letter.upper()} & options.keys()


def _described(text: str, options: dict[str, str]) -> set[str]:
    worded = (key for key in options if options[key] and not _BARE_LETTER.fullmatch(options[key]))
    return {key for key in worded if same(text, options[key])}


def same(given: str, expected: str, tolerance: float = 0) -> bool:
    """Both texts are tidied. The label is a verdict, a value, or else a phrase."""
    if given.rstrip(".") == expected.rstrip("."):
        return True
    # Against "No, there are 3.", a bare "No" is right, but other words must be the label's.
    verdict = re.fullmatch(r"(?i)(yes|no|true|false)(?:[.!]?|[.,!] (\D.* .*))", expected)
    if verdict and (not verdict[2] or " " not in given):
        said = {match[2].lower() for match in prose.stated(given, _VERDICT)}
        meant = {word in ("yes", "true", "not false") for word in said}
        return meant == {verdict[1].lower() in ("yes", "true")}
    if wanted := _expected_value(expected, given):
        found = _values(given if re.search(r"\d", given) else _NOTHING.sub(r"\1 0", given))
        return bool(found) and all(same_value(value, wanted, tolerance) for value in found)
    is_question = given.endswith("?") and not expected.endswith("?")
    return not is_question and _words(expected) in (_words(given), _words(prose.phrase(given)))


def _values(text: str) -> list[Value]:
    return [value for match in prose.stated(text, VALUE, read) if (value := read(match))]


def _expected_value(expected: str, given: str) -> Value | None:
    """The value in "x = 7", "7 cm" or "7 apples", but not in "007", "H2O", "3D" or "7 Samurai"."""
    if match := VALUE.fullmatch(expected.rstrip(".")):
        is_name = _NAME_OR_CODE.fullmatch(match[1])
        is_counted = re.fullmatch(r"(?: [a-z]+s| inch| min| rad| ?[一-鿿]+)?", match[2] or "")
        return read(match) if is_counted and not is_name else None
    stated = _values(expected) or list(filter(None, map(read, VALUE.finditer(expected))))
    if len(expected.split()) < 4 or expected[-1] != "." or len({v.formula for v in stated}) != 1:
        return None
    # A sentence's value is enough by itself, but any other words must include the sentence's.
    needed = set(re.findall(r"[^\W\d]{3,}", re.sub(FILLER, "", expected.casefold())))
    enough = VALUE.fullmatch(given.rstrip(".")) or needed <= set(_words(given).split())
    return stated[0] if enough else None


def _words(text: str) -> str:
    """The words, numbers and symbols, without case, punctuation, "and" or a leading article."""
    text = re.sub(r"^\[(?![a-z], ?[a-z]\])(.*)\]\.?$", r"\1", text)  # A list, but no interval.
    bare = re.sub(r"^\W*(?:an?|the) (?=\w)|(?<=[a-z])-(?=[a-z]{2})| and ", " ", text.casefold())
    found = re.findall(r"\.?\d[\d.:]*(?<![.:])[!'\"]*|[^\W\d]+|[^\s.,;:!?'\"“”‘’。、()]", bare)
    return " ".join(found) or text.strip()
