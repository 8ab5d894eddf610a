"""Decodes images to what a viewer shows on a white page."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from rlvlm.data.media.references import open_reference
from rlvlm.data.rows import Reference
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings, LimitSettings

#: Only these are allowed, since Pillow runs a program for some formats (Ghostscript for EPS).
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}
_ORIENTATION = 0x0112  # The EXIF tag. Its values 5 to 8 swap width and height.

# Pillow warns about odd metadata, and about large sizes, which `check_size` handles. This is set
# once: a change of filters makes Python show every other warning again.
warnings.filterwarnings("ignore", module=r"PIL\.")


def load_image(source: Reference, settings: DataSettings) -> Image.Image:
    with _opened(source, settings) as (image, _):
        return on_white(ImageOps.exif_transpose(image))


def probe_image(source: Reference, settings: DataSettings) -> tuple[int, int]:
    """The size after EXIF rotation. Only a PNG, JPEG or WebP that looks whole avoids a decode."""
    with _opened(source, settings) as (image, content):
        if not _looks_whole(image.format or "", content):
            image.load()
        # The base class's getexif is called, since PNG's decodes the pixels to find trailing EXIF.
        turned = Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def check_size(width: int, height: int, limits: LimitSettings) -> None:
    if min(width, height) < 1:
        raise BadRow("has no pixels")
    if width * height > limits.pixels:
        raise BadRow(f"is {width}x{height}, over the {limits.pixels:,} of data.limits.pixels")
    if max(width, height) > limits.aspect_ratio * min(width, height):
        raise BadRow(
            f"is {width}x{height}, thinner than the {limits.aspect_ratio:g} to 1 of "
            "data.limits.aspect_ratio. Pad or crop it"
        )


def on_white(image: Image.Image) -> Image.Image:
    """RGB from any mode. `convert` alone turns transparency black, and clips 16 bits to white."""
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bit(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        shown = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        image = shown or image
    if not image.has_transparency_data:
        return image.convert("RGB")
    page = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(page, image.convert("RGBA")).convert("RGB")


def thumbnail(image: Image.Image, side: int = 384) -> str:
    """A JPEG, in base 64."""
    image = image.copy()  # It may be the caller's own, which later steps train on.
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()


def _looks_whole(kind: str, content: bytes) -> bool:
    if kind == "WEBP":  # Its first 8 bytes end in the length of the rest.
        return len(content) >= 8 + int.from_bytes(content[4:8], "little")
    return kind in _ENDINGS and content.endswith(_ENDINGS[kind])


def _eight_bit(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # Float and 32-bit images don't state their white level, so take the first usual one that fits.
    whites = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in whites if values.max() <= white), values.max())
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


@contextmanager
def _opened(source: Reference, settings: DataSettings) -> Iterator[tuple[Image.Image, bytes]]:
    """Yields the undecoded, size-checked image and its bytes. Decoding errors become BadRow."""
    try:
        if isinstance(source, Image.Image):
            image, content = source, b""
        else:
            content = _read(source, settings)
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        check_size(*image.size, settings.limits)
        yield image, content
    except UnidentifiedImageError:
        raise BadRow(f"isn't a readable image ({', '.join(_FORMATS)})") from None
    except Image.DecompressionBombError as error:
        raise BadRow(f"has too many pixels (see data.limits.pixels): {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError, ImageCms.PyCMSError) as error:
        raise BadRow(f"is truncated or damaged: {error}") from None


def _read(source: str | bytes, settings: DataSettings) -> bytes:
    with open_reference(source, settings) as file:
        if cause := settings.limits.check_bytes(file.seek(0, io.SEEK_END)):
            raise BadRow(cause)
        file.seek(0)
        return file.read()
