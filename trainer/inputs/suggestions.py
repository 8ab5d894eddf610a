"""Finds the setting that a misspelt key was meant to be."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher


def meant_key(given: str, known: Collection[str]) -> str | None:
    """None unless exactly one fits, since a wrong hint sends its reader to set the wrong thing.

    Only a name that two groups have is given with both.
    """
    words, leaf = _words(given), given.rpartition(".")[2]

    def is_misspelt(key: str) -> bool:
        key_words = _words(key)
        if "".join(key_words) == "".join(words):
            return True
        return len(key_words) == len(words) and all(map(_is_typo, words, key_words))

    def is_cut_short(key: str) -> bool:
        return key.startswith(f"{given}_") or key.endswith(f".{given}")

    def is_misplaced(key: str) -> bool:
        """One word, such as `path`, means something else in each group."""
        return "_" in leaf and key.partition(".")[2] == leaf

    for fits in (is_misspelt, is_cut_short, is_misplaced):
        if found := [key for key in known if fits(key)]:
            most = 2 if fits is is_misplaced else 1
            return " or ".join(sorted(found)) if len(found) <= most else None
    return None


def _words(key: str) -> list[str]:
    return re.split(r"[._-]", key.lower())


def _is_typo(given: str, word: str) -> bool:
    """A swap of letters, or a slip in at most a quarter of them."""
    return sorted(given) == sorted(word) or SequenceMatcher(None, given, word).ratio() >= 0.75
