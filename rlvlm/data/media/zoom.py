"""The built-in tool."""

import math
from collections.abc import Callable, Sequence

from PIL import Image

SCALE = 1000


def zoom_on(images: Callable[[], Sequence[Image.Image]]) -> Callable[..., Image.Image]:
    """`images` gives the row's own, which no processor has made smaller."""

    def zoom(box: list[float], image: int = 1) -> Image.Image:
        """Look closer at part of an image in the question, at its full resolution.

        Args:
            box: The part to see, as [left, top, right, bottom]. Each is from 0 to 1000, with 0, 0
                at the image's top left corner and 1000, 1000 at its bottom right corner.
            image: Which of the question's images, counted from 1.
        """
        if not (row_images := images()):
            raise ValueError("the question has no image")
        if type(image) is not int or not 1 <= image <= len(row_images):
            raise ValueError(f"image must be a whole number from 1 to {len(row_images)}")
        numbers = isinstance(box, list) and all(type(edge) in (int, float) for edge in box)
        if not numbers or len(box) != 4:
            raise ValueError("box must be four numbers: [left, top, right, bottom]")
        left, top, right, bottom = box
        if not (0 <= left < right <= SCALE and 0 <= top < bottom <= SCALE):
            raise ValueError(f"box needs 0 <= left < right <= {SCALE}, and so for top and bottom")
        width, height = row_images[image - 1].size
        near = math.floor(left * width / SCALE), math.floor(top * height / SCALE)
        far = math.ceil(right * width / SCALE), math.ceil(bottom * height / SCALE)
        return row_images[image - 1].crop((*near, *far))

    return zoom
