import functools
import http.server
import io
import threading
import warnings

import numpy as np
import pytest
from PIL import Image

from rlvlm.data.media.loading import load_media, probe_media
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings, LimitSettings

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def row_of(image):
    return open_rows([{"prompt": "Why?", "image": image}], DataSettings(), "data.train")[0]


def shown(image, **settings):
    probe_media(row_of(image), DataSettings(**settings))
    (picture,) = load_media(row_of(image), DataSettings(**settings)).images
    assert picture.mode == "RGB"
    return picture


def refused(image, cause, **settings):
    for read in (probe_media, load_media):
        with pytest.raises(BadRow, match=cause):
            read(row_of(image), DataSettings(**settings))


@pytest.mark.parametrize(
    "mode, colour, options, expected",
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("RGBA", (0, 0, 0, 255), {}, (0, 0, 0)),
        ("LA", (0, 128), {}, (127, 127, 127)),
        ("P", (9, 8, 7), {}, (9, 8, 7)),
        ("P", (9, 8, 7), {"transparency": 0}, (255, 255, 255)),
        ("L", 90, {}, (90, 90, 90)),
        ("1", 1, {}, (255, 255, 255)),
        ("I;16", 257 * 100, {}, (100, 100, 100)),
        ("F", 0.2, {"format": "TIFF"}, (51, 51, 51)),
        ("CMYK", (0, 255, 255, 0), {"format": "JPEG"}, (255, 0, 0)),
    ],
)
def test_the_picture_is_what_a_viewer_shows_on_white(mode, colour, options, expected):
    assert shown(encoded(Image.new(mode, (8, 8), colour), **options)).getpixel((0, 0)) == expected


def test_exif_rotation_is_applied():
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # Turn clockwise, which takes the left side to the top.
    picture = shown(encoded(image, "JPEG", exif=exif))
    assert picture.size == (16, 32) and picture.getpixel((8, 4)) == (255, 255, 255)


def test_thin_images_are_read_or_named():
    assert shown(Image.new("RGB", (198, 24))).size == (198, 24)
    refused(Image.new("RGB", (1093, 5)), "1093x5.*data.limits.aspect_ratio")


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_a_truncated_file_is_named(tmp_path, format):
    content = encoded(NOISE, format)
    assert shown(content + b"\0").size == (64, 64)
    (path := tmp_path / "coupé à moitié").write_bytes(content[: len(content) // 2])
    refused(path, "coupé à moitié.* truncated")


def test_other_bad_files_are_named(tmp_path):
    refused(tmp_path / "gone.png", r"image 1 \(.*gone.png\) doesn't exist")
    refused(tmp_path, "isn't a file")
    refused(b"<html>", "isn't a readable image")
    refused(encoded(NOISE), "data.limits.pixels", limits=LimitSettings(pixels=4000))
    refused(encoded(NOISE), "data.limits.row_mb", limits=LimitSettings(row_mb=0.001))


def test_a_url_is_fetched_only_when_allowed(tmp_path):
    NOISE.save(tmp_path / "é 1.png")
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/é 1.png"
        refused(url, "data.allow_urls=true")
        assert not requests
        assert shown(url, allow_urls=True).tobytes() == NOISE.tobytes()
        refused(url + "x", "404", allow_urls=True)
        server.shutdown()


def test_loading_an_image_does_not_bring_back_a_warning_that_was_shown():
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            shown(encoded(NOISE))
            warnings.warn("This is said once.", FutureWarning, stacklevel=1)
    assert len(caught) == 1


def test_a_whole_webp_is_probed_without_a_decode(monkeypatch):
    whole = encoded(NOISE, "WEBP")
    refused(whole[:-20], "truncated or damaged")
    decoded = []
    monkeypatch.setattr("PIL.WebPImagePlugin.WebPImageFile.load", lambda _: decoded.append(1))
    probe_media(row_of(whole), DataSettings())
    assert decoded == []
