"""What the scan finds out about one row, in a form that can be remembered."""

import os
import time
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.media.loading import probe_media
from rlvlm.data.rows import Reference, Row
from rlvlm.errors import BadRow
from rlvlm.redaction import redact
from rlvlm.trainer.storage.folder import encoded


class Finding(NamedTuple):
    """It holds nothing of the row's position, which an edit of other rows may change."""

    #: A checksum of the row's problem, and one of all that it holds.
    digests: list[int]
    #: The paths and URLs of its media.
    files: list[str]
    #: Their `stamp` before they were read. None if this finding must not be used again.
    stamp: int | None
    tokenised: bool
    #: Why the row is bad. Only a good row has the other fields.
    cause: str | None = None
    images: int = 0
    videos: int = 0
    answered: bool = False
    source: str = ""
    #: For `check`: the prompt's length, or 0 for an agent, and the rest of its rows.jsonl line.
    tokens: int = 0
    line: str = ""


def examine(
    read: Callable[[], Row], encoder: PromptEncoder, deadline: float, measure: bool, home: str
) -> Finding:
    """Before `deadline`, decodes and tokenises the row. After it, only probes its media."""
    in_full = time.monotonic() < deadline
    found = Finding([0, 0], [], stamp([], home), in_full)
    try:
        row = read()
        media = row.media
        files = [f if f.startswith("/") else redact(f) for f in media if isinstance(f, str)]
        stamped = stamp(files, home)
        found = Finding(_digests(row, media), files, stamped, in_full)  # Even if it turns out bad.
        encoder.check(row)
        if in_full:
            group = encoder.encode(row)
        else:
            probe_media(row, encoder.settings)
    except BadRow as error:
        may_pass = _has_url(found) or _is_the_systems(error)
        return found._replace(cause=str(error), stamp=None if may_pass else found.stamp)
    images, videos, source = len(row.images), len(row.videos), row.columns.get("data_source")
    found = Finding(*found[:5], images, videos, row.answer is not None, str(source or ""))
    if not measure:
        return found
    prompt = None if encoder.goes_to_an_agent(row) else group.prompt
    line: dict[str, Any] = {
        "prompt": prompt and prompt.text,
        "prompt_tokens": prompt and len(prompt.ids),
        "answer": row.answer,
        "modality": modality(images, videos),
    } | ({"completion": group.episodes[0].text} if group.episodes else {})
    found = found._replace(tokens=line["prompt_tokens"] or 0, line=encoded(line).decode())
    return found._replace(stamp=None) if _has_url(found) else found


def stamp(files: list[str], home: str) -> int:
    """Changes when a file does, even if its size and time are kept, or when `~` means another."""
    states: list[tuple | None] = []
    for file in files:
        try:
            seen = os.stat(file)  # noqa: PTH116 (a Path would double the time)
            states.append((seen.st_size, seen.st_mtime_ns, seen.st_ctime_ns, file.startswith(home)))
        except (OSError, ValueError):
            states.append(None)
    return xxh3_64_intdigest(repr(states).encode())


@cache
def modality(images: int, videos: int) -> str:
    kinds = ["image" if images == 1 else "multi-image"] if images else []
    return "+".join([*kinds, "video"] if videos else kinds) or "text"


def _digests(row: Row, media: list[Reference]) -> list[int]:
    problem = zlib.crc32(ascii(row.prompt).encode())
    for item in media:
        if isinstance(item, str):  # By name and size, since its folder may have moved.
            size = os.path.isfile(item) and os.path.getsize(item)  # noqa: PTH113, PTH202 (or a URL)
            item = ascii((Path(item).name, size)).encode()
        problem = zlib.crc32(item if isinstance(item, bytes) else item.tobytes(), problem)
    return [problem, zlib.crc32(ascii((row.messages, row.columns)).encode(), problem)]


def _has_url(found: Finding) -> bool:
    return not all(file.startswith("/") for file in found.files)


def _is_the_systems(error: BaseException | None) -> bool:
    """Whether a failed read or a lack of memory led to it, either of which may not happen again."""
    if isinstance(error, OSError | MemoryError | RuntimeError):  # The last is torch's MemoryError.
        return True
    return error is not None and _is_the_systems(error.__context__)
