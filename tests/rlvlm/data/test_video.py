from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from rlvlm.data.media import video_files
from rlvlm.data.media.loading import load_media, probe_media
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings, LimitSettings, VideoSettings
from tests.rows import picture

CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".wmv": "wmv2", ".ogv": "libvpx"}


def drawn(number):
    """A frame that spells its number in eight black or white bars."""
    bars = np.unpackbits(np.uint8(number)).repeat(8) * 255
    return np.broadcast_to(bars[None, :, None], (32, 64, 3)).copy()


def numbers(frames):
    return [int(np.packbits(frame[16, 4::8, 0] > 127)[0]) for frame in frames]


def clip(path, count, rate, milliseconds=None, rotation=0, audio_s=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(CODECS.get(path.suffix, "libx264"), rate)
        stream.cctx.width, stream.cctx.height, stream.cctx.gop_size = 64, 32, 10
        if milliseconds:
            stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if audio_s:
            sound = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_s), "f4"), "fltp", "mono")
            sound.sample_rate, sound.pts = 8000, 0
            audio = container.add_stream("aac", 8000, layout="mono")
            container.mux(audio.encode(sound) + audio.encode())
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(drawn(number), format="rgb24")
            frame.pts = milliseconds[number] if milliseconds else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def row_of(source, **options):
    record = {"prompt": "Why?", "videos": [{"video": source, **options}]}
    return open_rows([record], DataSettings(), "data.train")[0]


def sampled(source, settings=None, **options):
    row, settings = row_of(source, **options), settings or DataSettings()
    probe_media(row, settings)
    return load_media(row, settings).videos[0]


def refused(source, cause, settings=None, **options):
    for read in (probe_media, load_media):
        with pytest.raises(BadRow, match=cause):
            read(row_of(source, **options), settings or DataSettings())


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".avi", ".ts"])
@pytest.mark.parametrize(
    "rate, count, expected",
    [
        (1, 5, [0, 1, 2, 3, 4, 4]),
        (4, 12, [0, 2, 4, 7, 9, 11]),
        (Fraction(30000, 1001), 90, [0, 18, 36, 53, 71, 89]),
    ],
)
def test_frames_match_their_timestamps(tmp_path, suffix, rate, count, expected):
    video = sampled(clip(tmp_path / f"clip %d é{suffix}", count, rate))
    assert numbers(video.frames) == video.frames_indices == expected
    assert video.frames.dtype == np.uint8 and video.total_num_frames == count
    assert (video.fps, video.duration) == pytest.approx((rate, count / rate), rel=1e-3)


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    times = [*range(0, 1000, 50), 2000, 3000, 4000]
    video = sampled(clip(tmp_path / "a.mp4", len(times), 20, times), nframes=6)
    assert [index / video.fps for index in video.frames_indices] == [0, 0.8, 1.6, 2.4, 3.2, 4]
    assert numbers(video.frames) == [0, 16, 19, 20, 21, 22]
    assert video.frames_indices[-1] < video.total_num_frames


def test_a_rotated_clip_is_upright(tmp_path):
    video = sampled(clip(tmp_path / "a.mp4", 2, 1, rotation=90))
    assert numbers(np.rot90(video.frames, -1, axes=(1, 2))) == [0, 1]


def test_one_frame_makes_a_pair(tmp_path):
    assert sampled(clip(tmp_path / "a.mp4", 1, 30).read_bytes()).frames_indices == [0, 0]


def test_sound_may_outlast_the_picture(tmp_path):
    assert numbers(sampled(clip(tmp_path / "a.mkv", 4, 4, audio_s=3)).frames) == [0, 1, 2, 3]


def test_a_parts_options_override_the_runs(tmp_path):
    path, settings = clip(tmp_path / "a.mp4", 40, 4), DataSettings(video=VideoSettings(1, 4, 8))
    for options, count in [
        ({}, 8),
        ({"max_frames": 3}, 2),
        ({"fps": 0.6}, 6),
        ({"nframes": 12}, 12),
    ]:
        assert len(sampled(path, settings, **options).frames) == count
    assert numbers(sampled(path, settings, video_start=2, video_end=3).frames) == [8, 9, 10, 11]


def test_distant_frames_are_reached_by_seeking(tmp_path, monkeypatch):
    decoded, advance = [], video_files._advance

    def counting(frames, stamp):
        return advance((decoded.append(frame.pts) or frame for frame in frames), stamp)

    monkeypatch.setattr(video_files, "_advance", counting)
    assert numbers(sampled(clip(tmp_path / "a.mp4", 250, 25), nframes=4).frames) == [
        0,
        83,
        166,
        249,
    ]
    assert len(decoded) == len(set(decoded)) <= 40


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_frames_that_no_other_needs_are_skipped_and_no_pixel_changes(tmp_path, monkeypatch, suffix):
    scene = np.asarray(picture(0, (256, 32)))
    with av.open(path := tmp_path / f"a{suffix}", "w") as container:
        stream = container.add_stream("libx264", 25, {"x264-params": "bframes=3:b-adapt=0"})
        stream.cctx.width, stream.cctx.height = 64, 32
        for left in range(100):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 64])))
        container.mux(stream.encode())
    with av.open(path) as container:
        every = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    decoded, advance = [], video_files._advance

    def counting(frames, stamp):
        return advance((decoded.append(frame.pts) or frame for frame in frames), stamp)

    monkeypatch.setattr(video_files, "_advance", counting)
    for count in (100, 60, 34, 8):
        decoded.clear()
        video = sampled(path, nframes=count)
        assert np.array_equal(video.frames, every[video.frames_indices])
    assert len(decoded) <= 60


def test_a_list_of_frames_is_thinned_only_by_the_limits():
    frames = [Image.fromarray(drawn(number)) for number in range(7)]
    video = sampled(frames, fps=0.5)
    assert numbers(video.frames) == video.frames_indices == [0, 1, 2, 3, 4, 5, 6, 6]
    assert (video.fps, video.duration, video.total_num_frames) == (0.5, 14, 7)
    assert numbers(sampled(frames, max_frames=4).frames) == [0, 2, 4, 6]
    refused([frames[0], Image.new("RGB", (9, 9))], "frame 1 is 64x32, and frame 2 is 9x9")


@pytest.mark.parametrize(
    "name, options",
    [("a.mp4", {"movflags": "faststart"})]
    + [(f"a.{suffix}", {}) for suffix in ("mp4", "mkv", "avi", "flv", "wmv", "ogv", "gif", "png")],
)
def test_a_truncated_clip_is_named(tmp_path, name, options):
    if (path := tmp_path / name).suffix in (".gif", ".png"):
        first, *rest = (Image.fromarray(drawn(number)) for number in range(200))
        first.save(path, save_all=True, append_images=rest, duration=100)
    else:
        clip(path, 200, 10, **options)
    assert numbers(sampled(path).frames)[-1] == 199
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    refused(path, f"{name}.* truncated")


def test_limits(tmp_path):
    path = clip(tmp_path / "a.mp4", 40, 4)
    for name, limit in {"pixels": 2000, "frames": 10, "video_pixels": 20_000}.items():
        refused(path, f"data.limits.{name}", DataSettings(limits=LimitSettings(**{name: limit})))


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile a.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n"],
)
def test_a_playlist_is_not_followed(tmp_path, playlist):
    clip(tmp_path / "a.ts", 4, 4)
    (tmp_path / "b.mp4").write_text(playlist)
    refused(tmp_path / "b.mp4", "isn't a video file")
