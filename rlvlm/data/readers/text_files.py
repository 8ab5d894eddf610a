"""Turns a file's bytes into text."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path

from bs4.dammit import EncodingDetector

from rlvlm.errors import BadRow, UserError

ENCODING_FIX = "Save it as UTF-8, or set data.encoding (cp1252 for Excel in the West)"


@contextmanager
def open_text(path: Path, stated: str) -> Iterator[TextIOWrapper]:
    """Decodes as the byte-order mark says, or else as stated. The mark stays, as U+FEFF."""
    with path.open("rb") as raw:
        encoding = next(EncodingDetector(raw.peek(), user_encodings=[stated]).encodings)
        try:
            # A stray byte spoils one row of UTF-8. Elsewhere it shows that the encoding is wrong.
            errors = "surrogateescape" if codecs.lookup(encoding).name == "utf-8" else "strict"
            yield TextIOWrapper(raw, encoding, errors, newline="")
        except (UnicodeError, LookupError):
            raise UserError(f"it isn't {encoding} text. {ENCODING_FIX}.") from None


def checked(text: str) -> str:
    """Refuses the stray bytes that `open_text` let through."""
    try:
        return text.encode().decode()
    except UnicodeEncodeError:
        raise BadRow(f"it isn't UTF-8 text. {ENCODING_FIX}") from None
