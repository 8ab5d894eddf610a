"""Turns the many ways that data points at media into references, and opens them."""

import base64
import http.client
import io
import math
import os
import posixpath
import re
import stat
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from PIL import Image

from rlvlm.addresses import explained, locate, patiently
from rlvlm.data.cells import is_empty, is_padding, unpacked
from rlvlm.data.extras import unread
from rlvlm.data.rows import Folder, Options, Reference, VideoReference
from rlvlm.errors import BadRow, TrainingError, UserError
from rlvlm.settings.data import DataSettings

T = TypeVar("T")

#: The keys that may hold a dict's media. `bytes` is first, since a `path` beside it is only a name.
_PAYLOAD_KEYS = ("bytes", "image", "video", "image_url", "video_url", "url", "path", "base64")
_SIZES = ("min_pixels", "max_pixels", "resized_width", "resized_height")
_TIMES = ("fps", "sample_fps", "nframes", "min_frames", "max_frames", "video_start", "video_end")
_OPTIONS = {"image": _SIZES, "video": (*_SIZES, "total_pixels", *_TIMES)}
_LIKE_AN_OPTION = re.compile(r"pixels|resize|fps|frames|crop|(^|_)(start|end)($|_)")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_BUCKETS = ("s3://", "gs://")
_TIMEOUT_S = 30
_WHERE_PATHS_START = "Relative paths start from the data file's folder, or from data.media_dir"


class InStorage(str):
    """The address of media in the same bucket as its data, and so trusted."""


def payload(value: Any) -> Any:
    """The media inside a typed part or a `{bytes, path}` struct; None if there is none."""
    while isinstance(value, dict):
        key = next((key for key in _PAYLOAD_KEYS if not is_empty(value.get(key))), None)
        if key == "base64":
            return f"data:;base64,{value[key]}"
        value = value[key] if key else None
    return value


def listed(cell: Any, kind: str) -> list[Any]:
    """The images or videos in a cell, which may hold none, one or several."""
    cell = unpacked(cell)
    items = list(cell) if isinstance(cell, list | tuple) else [cell]
    if len(items) == 1 and is_padding(items):
        return []
    if kind == "video" and items and all(map(_is_frame, items)):
        return [items]
    return items


def _is_frame(value: Any) -> bool:
    value = payload(value)
    if isinstance(value, str):
        return value.lower().endswith(IMAGE_SUFFIXES) or value.startswith("data:image/")
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG", b"\xff\xd8\xff"))
    return isinstance(value, Image.Image)


def reference(value: Any, folder: Folder) -> Reference:
    """Converts one image or file in the data to a Reference. Relative paths start at `folder`."""
    media = payload(value)
    if isinstance(media, bytes | Image.Image):
        return media
    if not isinstance(media, str | os.PathLike) or is_empty(media):
        raise BadRow(
            f"{value!r:.80} isn't media. Give a path, bytes, {{bytes, path}}, a data URI "
            "or a PIL image"
        )
    text = str(media).strip()
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except ValueError as error:
            raise BadRow(f"a data URI isn't valid base64: {error}") from None
    if isinstance(folder, str) and not text.startswith(("/", "~")):
        scheme, _, start = folder.partition("://")
        if not _URL.match(text):
            path = posixpath.join(start, text.replace("\\", "/"))
            text = f"{scheme}://{posixpath.normpath(path)}"
        # A web server's files are fetched as those of any other URL are.
        if (
            text.startswith(f"{scheme}://{start.partition('/')[0]}/")
            and "http" not in scheme.lower()
        ):
            return InStorage(text)
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        spellings = [text, urllib.parse.unquote(text)]
    elif _URL.match(text):
        return text
    else:
        spellings = [text, text.replace("\\", "/")]  # The data may have Windows paths.
    paths = [Path(folder, os.path.expanduser(name)).absolute() for name in spellings]  # noqa: PTH111
    if paths[0] != paths[1] and not os.path.exists(paths[0]):  # noqa: PTH110 (never raises)
        return str(paths[1])
    return str(paths[0])


def video_reference(value: Any, part: dict, ignored: list[str], folder: Folder) -> VideoReference:
    options = options_of("video", value, part, ignored)
    if isinstance(source := payload(value), list | tuple):
        return VideoReference([reference(frame, folder) for frame in source], options)
    if "sample_fps" in options:
        raise unread("sample_fps", "sample_fps is for a list of frames, and a file takes fps")
    return VideoReference(reference(value, folder), options)


def options_of(kind: str, item: Any, part: dict[str, Any], ignored: list[str]) -> Options:
    """Those in the message's `part` override those in the column's `item`."""
    options = {}
    for holder in (item, part):
        for name, value in holder.items() if isinstance(holder, dict) else ():
            if is_empty(value) or name in ignored or not _LIKE_AN_OPTION.search(name):
                continue
            if name not in _OPTIONS[kind]:
                raise unread(name, f"its {kind} has the option {name}, which rlvlm doesn't know")
            try:
                options[name] = number = float(value)
            except (TypeError, ValueError):
                number = math.nan
            if not (0 < number < math.inf or (number == 0 and name == "video_start")):
                raise BadRow(f"its {kind}'s {name} is {value!r}, but must be a number above 0")
    if ("resized_width" in options) != ("resized_height" in options):
        raise BadRow(f"its {kind} needs both resized_width and resized_height, or neither")
    return options


def named(label: str, read: Callable[..., T], item: Any, settings: DataSettings) -> T:
    """Reads `item`, prefixing any BadRow with `label`, and with the path or URL if there is one."""
    try:
        return read(item, settings)
    except BadRow as error:
        source = item.source if isinstance(item, VideoReference) else item
        name = f" ({source:.300})" if isinstance(source, str) else ""
        raise BadRow(f"{label}{name} {error}") from None


def open_reference(source: str | bytes, settings: DataSettings) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, InStorage) or (settings.allow_urls and source.startswith(_BUCKETS)):
        return io.BytesIO(_read_from_storage(source, settings))
    if _URL.match(source):
        return io.BytesIO(_download(source, settings))
    try:
        if not stat.S_ISREG(Path(source).stat().st_mode):  # Opening a pipe would wait for ever.
            raise BadRow("isn't a file")
        return Path(source).open("rb")
    except (FileNotFoundError, ValueError):
        raise BadRow(f"doesn't exist. {_WHERE_PATHS_START}") from None
    except OSError as error:
        raise BadRow(f"can't be opened: {error.strerror}") from None


def _download(url: str, settings: DataSettings) -> bytes:
    if not url.lower().startswith(("http://", "https://", *_BUCKETS)):
        raise BadRow(
            "is a URL that isn't http, https, s3 or gs. Copy the file here and give its path"
        )
    if not settings.allow_urls:
        raise BadRow("is a URL. Set data.allow_urls=true to fetch it")
    try:
        address = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        with urllib.request.urlopen(address, timeout=_TIMEOUT_S) as response:
            content = response.read(int(settings.limits.row_mb * 1e6) + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadRow(f"can't be fetched: {error}") from None
    if cause := settings.limits.check_bytes(len(content)):
        raise BadRow(cause)
    return content


def _read_from_storage(address: str, settings: DataSettings) -> bytes:
    """An outage or an expired key must not make a row bad, which could then be skipped."""

    def read() -> bytes:
        system, path = locate(address)
        with system.open_input_file(path) as file:
            if cause := settings.limits.check_bytes(file.size()):
                raise BadRow(cause)
            return file.read()

    try:
        return patiently(read)
    except BadRow:
        raise
    except FileNotFoundError:
        raise BadRow(f"doesn't exist. {_WHERE_PATHS_START}") from None
    except UserError as error:
        raise BadRow(f"can't be read: {error}") from None
    except OSError as error:
        raise TrainingError(f"{address} can't be read: {explained(error)}") from None
