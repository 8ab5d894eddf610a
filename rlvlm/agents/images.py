"""The images of an episode's calls. An agent sends each many times, and it is stored once."""

import asyncio
import weakref
from pathlib import Path

from cachetools import LRUCache
from xxhash import xxh3_128_digest

from rlvlm.agents.calls import Refusal
from rlvlm.data.media.references import open_reference, reference
from rlvlm.env.stored_images import StoredImage, store_file
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings


class ImageFile:
    """Its file is deleted once neither the cache nor an open call holds it."""

    def __init__(self, stored: StoredImage) -> None:
        self.stored = stored
        weakref.finalize(self, Path(stored.path).unlink, missing_ok=True)


class ImageCache:
    def __init__(self, size: int, settings: DataSettings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self._files = LRUCache[bytes, ImageFile](size)

    async def get(self, url: str, param: str) -> ImageFile:
        """`param` names the image in an error."""
        try:
            # What an address serves may change, so only a data URL stands for its content.
            is_data = url.startswith("data:")
            source = url if is_data else await asyncio.to_thread(self._download, url)
            key = xxh3_128_digest(source.encode() if isinstance(source, str) else source)
            if not (file := self._files.get(key)):
                file = self._files[key] = await asyncio.to_thread(self._store, source)
        except BadRow as error:
            raise Refusal(f"The image in {param} {error}.", param, "invalid_image") from None
        return file

    def _download(self, url: str) -> bytes:
        if not url.lower().startswith(("http://", "https://")):
            raise BadRow("must be a data URL, as in data:image/png;base64,...")
        with open_reference(url, self._settings) as file:
            return file.read()

    def _store(self, source: str | bytes) -> ImageFile:
        try:
            content = reference(source, self._folder)
        except BadRow:
            raise BadRow("isn't valid base64") from None
        assert isinstance(content, bytes)
        return ImageFile(store_file(content, self._settings, self._folder))
