"""Calls an environment's `context(messages)`, which chooses what the policy's next turn sees.

The driver has a message's content as a list of items, which hold no pixels. The user's method gets
and gives ordinary chat messages.
"""

import json
import re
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
#: An image's size, and a hash of its pixels.
Pixels = tuple[tuple[int, int], bytes]
ROLES = ("system", "developer", "user", "assistant", "tool")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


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
    """One call of the method."""

    def __init__(
        self,
        row_images: Callable[[], list[Image.Image]],
        settings: DataSettings,
        folder: Path,
        made: dict[Pixels, StoredImage],
    ) -> None:
        """`made` has the images that earlier calls have stored, and gets this one's."""
        self._made = made
        self._row_images, self._settings, self._folder = row_images, settings, folder
        #: The pixels of each image that the method was given, in order.
        self._pixels: dict[RowPart | StoredImage, Pixels] = {}
        #: The same images by the `id` of their object, since a screen may well repeat.
        self._objects: dict[int, tuple[RowPart | StoredImage, Image.Image]] = {}
        #: The row's texts that may hold a special token.
        self._row_texts: set[str] = set()
        #: The row's own images that have come back so far.
        self._returned: set[RowPart] = set()

    def __call__(
        self, method: Callable[[list[Message]], Any], conversation: list[Message]
    ) -> list[int | Message]:
        """A message that comes back unchanged is its number in the conversation."""
        given, made_before = [self._for_user(message) for message in conversation], len(self._made)
        numbers = {id(message): number for number, message in enumerate(given)}
        returned = method([*given])
        if not (isinstance(returned, list | tuple) and returned):
            raise TypeError(f"it gave {returned!r:.60}, not a list of messages")
        try:
            messages = [*map(self._from_user, returned)]
        except Exception:  # The driver won't hear of this call's files.
            for image in [*self._made.values()][made_before:]:
                Path(image.path).unlink()
            raise
        signatures = [*map(self._signature, conversation)]
        found, last = list[int | Message](), -1
        for original, message in zip(returned, messages, strict=True):
            signature = self._signature(message)
            same = [number for number, known in enumerate(signatures) if known == signature]
            # Not if an earlier message has taken one of the row's images that this one had.
            same = [n for n in same if _row_images(conversation[n]) <= _row_images(message)]
            if numbers.get(id(original)) in same:
                last = numbers[id(original)]
            elif same:  # A copy of one of several equal messages.
                last = next((number for number in same if number > last), same[0])
            found.append(last if same else message)
        return found

    def _for_user(self, message: Message) -> Message:
        row_texts = (item.value for item in message["content"] if _is_row_text(item))
        self._row_texts |= {text for text in row_texts if _BRACKETED.search(text)}
        parts: list[dict[str, Any]] = []
        for item in _with_texts_joined(message["content"]):
            if isinstance(item, str):
                parts.append({"type": "text", "text": item})
            elif isinstance(item, RowPart) and item.kind == "video":
                parts.append({"type": "video", "index": item.value})
            else:
                image = self._image(item)
                parts.append({"type": "image", "image": image, "size": list(image.size)})
        is_text = all("text" in part for part in parts)
        content = "".join(part["text"] for part in parts) if is_text else parts
        return _other_keys(message) | {"content": content}

    def _image(self, item: RowPart | StoredImage) -> Image.Image:
        if isinstance(item, RowPart):
            image = self._row_images()[item.value].copy()
            self._pixels[item] = _pixels_of(image)
        else:
            image, self._pixels[item] = load([item], self._settings)[0], (item.size, item.digest)
        self._objects[id(image)] = item, image
        return image

    def _from_user(self, message: Any) -> Message:
        if not (isinstance(message, Mapping) and message.get("role") in ROLES):
            raise TypeError(f"{message!r:.60} is not a message whose role is {' or '.join(ROLES)}")
        content = message.get("content") or ""
        parts = content if isinstance(content, list | tuple) else [content]
        items = [item for part in parts for item in self._items(part)]
        if message["role"] != "assistant":
            items = [piece for item in items for piece in self._with_row_texts(item)]
        elif not all(isinstance(item, str) for item in items):
            raise TypeError("an assistant's message can hold only text")
        return _other_keys(message) | {"content": items}

    def _items(self, part: Any) -> list[Any]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        text = part.get("text") if kind == "text" else part
        if isinstance(text, str):
            return [text.encode(errors="replace").decode()]
        if kind == "video" and isinstance(part.get("index"), int):
            return [RowPart("video", part["index"])]
        given = part.get("image") if kind == "image" else part
        origin = self._objects.get(id(given), (None,))[0]
        return [
            item if isinstance(item, str) else self._image_item(item, origin)
            for item in as_observation(part, self._settings)
        ]

    def _image_item(self, image: Image.Image, origin: Any) -> RowPart | StoredImage:
        """A known item with these pixels, `origin` if it still has them, or else a new file."""
        pixels = _pixels_of(image)
        candidates = (item for item in (origin, *self._pixels) if item not in self._returned)
        item: Any = next((item for item in candidates if self._pixels.get(item) == pixels), None)
        if item is None:
            item = self._made.get(pixels) or store([image], self._folder)[0]
            self._made[pixels], self._pixels[item] = item, pixels
        if isinstance(item, RowPart):  # A second copy of one counts as the environment's.
            self._returned.add(item)
        return item

    def _with_row_texts(self, item: Any) -> list[Any]:
        """Marks the row's own text in an edited message, so that its special tokens stay so."""
        if isinstance(item, str):
            for text in sorted(self._row_texts, key=len, reverse=True):
                if text in item:
                    before, _, after = item.partition(text)
                    rest = self._with_row_texts(after)
                    return [*self._with_row_texts(before), RowPart("text", text), *rest]
        return [item] if item != "" else []

    def _signature(self, message: Message) -> tuple:
        items = [self._pixels.get(item, item) for item in _with_texts_joined(message["content"])]
        return _other_keys(message), items


def _pixels_of(image: Image.Image) -> Pixels:
    return image.size, xxh3_128_digest(image.tobytes())


def _other_keys(message: Mapping[str, Any]) -> Message:
    """A copy of all but its content, as plain JSON."""
    others = {key: value for key, value in message.items() if key != "content" and value}
    return json.loads(json.dumps(others, default=str))


def _row_images(message: Message) -> set[RowPart]:
    return {i for i in message["content"] if isinstance(i, RowPart) and i.kind == "image"}


def _is_row_text(item: Any) -> bool:
    return isinstance(item, RowPart) and item.kind == "text"


def _with_texts_joined(items: Sequence[Any]) -> list[Any]:
    joined: list[Any] = []
    for item in items:
        item = item.value if _is_row_text(item) else item
        if isinstance(item, str) and joined and isinstance(joined[-1], str):
            joined[-1] += item
        elif item != "":
            joined.append(item)
    return joined
