"""Calls an environment's `context(messages)`, which chooses what the policy's next turn sees.

The driver has a message's content as a list of items, which hold no pixels. The user's method gets
and gives ordinary chat messages.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from xxhash import xxh3_128_digest

from rlvlm.data.rows import Row
from rlvlm.env.observations import as_observation
from rlvlm.env.stored_images import StoredImage, load, store
from rlvlm.settings.data import DataSettings

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


class RowPart(NamedTuple):
    """A text, an image or a video of the row's own prompt."""

    kind: str
    #: The text, or the number of the image or the video among the row's.
    value: Any


def row_items(row: Row) -> list[Message]:
    """The row's messages, with a `RowPart` for each part."""
    counts, messages = {"image": 0, "video": 0}, []
    for message in row.messages:
        items = []
        for part in message["content"]:
            if (kind := part["type"]) in counts:
                items.append(RowPart(kind, counts[kind]))
                counts[kind] += 1
            else:
                items.append(RowPart(kind, part["text"]))
        messages.append(message | {"content": items})
    return messages


class ContextCall:
    def __init__(
        self, row_images: Callable[[], list[Image.Image]], settings: DataSettings, folder: Path
    ) -> None:
        self._row_images, self._settings, self._folder = row_images, settings, folder
        #: The item for each image that the method was given, by its size and its pixels' hash.
        self._known: dict[tuple, RowPart | StoredImage] = {}

    def __call__(
        self, method: Callable[[list[Message]], Any], conversation: list[Message]
    ) -> list[int | Message]:
        """A message that comes back unchanged is its number in the conversation."""
        given = [self._for_user(message) for message in conversation]
        signatures = [*map(_signature, conversation)]
        returned = method(given)
        if not (isinstance(returned, list | tuple) and returned):
            raise TypeError(f"it gave {returned!r:.60}, not a list of messages")
        found, last = list[int | Message](), -1
        for message in map(self._from_user, returned):
            signature = _signature(message)
            same = [number for number, known in enumerate(signatures) if known == signature]
            if same:
                last = next((number for number in same if number > last), same[0])
            found.append(last if same else message)
        return found

    def _for_user(self, message: Message) -> Message:
        parts: list[dict[str, Any]] = []
        for item in _with_texts_joined(message["content"]):
            if isinstance(item, str):
                parts.append({"type": "text", "text": item})
            elif isinstance(item, RowPart) and item.kind == "video":
                parts.append({"type": "video", "index": item.value})
            else:
                parts.append({"type": "image", "image": (image := self._image(item))})
                parts[-1]["size"] = list(image.size)
        is_text = all("text" in part for part in parts)
        content = "".join(part["text"] for part in parts) if is_text else parts
        # A copy, since the method may edit its messages in place.
        return json.loads(json.dumps(message | {"content": None}, default=str)) | {
            "content": content
        }

    def _image(self, item: RowPart | StoredImage) -> Image.Image:
        if isinstance(item, RowPart):
            image = self._row_images()[item.value].copy()
            self._known.setdefault((image.size, xxh3_128_digest(image.tobytes())), item)
            return image
        self._known[item.size, item.digest] = item
        return load([item])[0]

    def _from_user(self, message: Any) -> Message:
        if not (isinstance(message, Mapping) and message.get("role") in ROLES):
            raise TypeError(f"{message!r:.60} is not a message whose role is {' or '.join(ROLES)}")
        content = message.get("content") or ""
        items = [
            item
            for part in (content if isinstance(content, list | tuple) else [content])
            for item in self._items(part)
        ]
        if message["role"] == "assistant" and not all(isinstance(item, str) for item in items):
            raise TypeError("an assistant's message can hold only text")
        others = {key: value for key, value in message.items() if key != "content" and value}
        return json.loads(json.dumps(others, default=str)) | {"content": items}

    def _items(self, part: Any) -> list[Any]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        text = part.get("text") if kind == "text" else part
        if isinstance(text, str):
            return [text.encode(errors="replace").decode()]
        if kind == "video" and isinstance(part.get("index"), int):
            return [RowPart("video", part["index"])]
        items: list[Any] = []
        for item in as_observation(part, self._settings):
            if isinstance(item, Image.Image):
                key = item.size, xxh3_128_digest(item.tobytes())
                items += [self._known[key]] if key in self._known else store([item], self._folder)
            else:
                items.append(item)
        return items


def _with_texts_joined(items: Sequence[Any]) -> list[Any]:
    joined: list[Any] = []
    for item in items:
        item = item.value if isinstance(item, RowPart) and item.kind == "text" else item
        if isinstance(item, str) and joined and isinstance(joined[-1], str):
            joined[-1] += item
        elif item != "":
            joined.append(item)
    return joined


def _signature(message: Message) -> tuple:
    others = {key: value for key, value in message.items() if key != "content" and value}
    return json.dumps(others, sort_keys=True, default=str), _with_texts_joined(message["content"])
