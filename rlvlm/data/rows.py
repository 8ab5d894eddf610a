"""One problem, in the form that every schema is read into."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

#: An absolute path, a URL, the bytes of a file, or a PIL image.
Reference = str | bytes | Image.Image
#: Where relative media paths start: a local folder, or an address.
Folder = Path | str
#: A row's own numbers for one image or video, such as `max_pixels` and `fps`.
Options = dict[str, float]


@dataclass(frozen=True)
class VideoReference:
    #: A video file, or its frames.
    source: Reference | list[Reference]
    options: Options = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    #: The position in the data, from 0.
    index: int
    #: Turns of typed parts, with the system prompt and template applied. A last assistant turn is
    #: the row's prefill.
    messages: list[dict[str, Any]]
    #: Undecoded, in the order of the image parts.
    images: list[Reference]
    image_options: list[Options]
    #: Undecoded, in the order of the video parts.
    videos: list[VideoReference]
    #: The answer as written in the data, or None if the row has none.
    answer: Any
    #: The prompt that rewards get: the data's own text or messages, without media or the answer.
    prompt: str | list[dict[str, Any]]
    #: The columns that aren't media, and `answer`.
    columns: dict[str, Any]
    #: In supervised training, `messages` goes on past the prompt, and these of them are learnt.
    taught: tuple[int, ...] = ()
    #: Set if its messages are those of an agent's call: what that call gives the chat template.
    agent_options: dict[str, Any] | None = None

    @property
    def media(self) -> list[Reference]:
        """Its images, and then each video's file or frames."""
        sources = (video.source for video in self.videos)
        return [*self.images, *(f for s in sources for f in (s if isinstance(s, list) else [s]))]
