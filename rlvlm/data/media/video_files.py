"""Reads video files with PyAV: when their frames appear, and the pixels of chosen ones."""

import io
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, BinaryIO
from uuid import UUID

import av
import numpy as np
from PIL import Image

from rlvlm.data.media.images import check_size, on_white
from rlvlm.data.media.references import open_reference
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings

#: Allows only containers that hold their own frames, and no protocol for opening other files.
#: FFmpeg would otherwise follow a playlist, whatever its suffix, to other files or hosts.
_CLOSED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng",
    "protocol_whitelist": "none",
}
#: These containers store presentation times and an index. Others are decoded from their start.
_SEEKABLE = ("mov", "matroska")
#: The nominal fps of a variable-rate video, so that index / fps still gives a frame's time.
_VARIABLE_RATE = 100.0
#: The bytes read at a file's start or end, which hold the longest Ogg page.
_EDGE = 2**16
#: Starts the object of a WMV's header that states the file's size.
_ASF_PROPERTIES = UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le


class VideoFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._open()
        self._seekable = self._container.format.name.startswith(_SEEKABLE)
        self._stamps: list[int] = []  # Every frame's timestamp, filled in by `timeline`.
        self._keys: list[int] = []  # The keyframes' timestamps.
        self._sought = 0  # The timestamp of the next frame that is wanted.
        self.height: int = self._stream.cctx.height
        self.width = round(self._stream.cctx.width * (self._stream.sample_aspect_ratio or 1))
        self.rate = float(self._stream.average_rate or self._stream.guessed_rate or 25)
        #: In seconds, from the header. It is 0 if the header states no duration.
        self.duration: float = (self._container.duration or 0) / av.time_base

    def _open(self) -> None:
        self._file.seek(0)
        self._container: Any = av.open(self._file, "r", container_options=dict(_CLOSED))
        cover_art = av.stream.Disposition.attached_pic
        streams = [s for s in self._container.streams.video if not s.disposition & cover_art]
        if not streams or streams[0].cctx is None:
            self.close()
            raise BadRow("has no video stream that can be decoded")
        self._stream = streams[0]

    def _rewind(self) -> None:
        """Opens the file again, because not every container can seek to its very start."""
        self.close()
        self._open()

    def close(self) -> None:
        self._container.close()

    def check_complete(self) -> None:
        """Compares the end of the file with what its header promises, without decoding."""
        if not self._ends_as_its_format_does():
            raise BadRow("is truncated: its end is missing")
        entries = self._stream.index_entries
        last = entries[len(entries) - 1] if len(entries) else None
        if last is not None and last.pos + last.size > self._size:
            raise BadRow("is truncated: its index lists frames past its end")
        promised = self.duration
        if self._container.format.name == "avi":  # FFmpeg shortens `duration` to fit the file.
            promised = self._stream.frames * float(self._stream.time_base)
        elif self._container.format.name.startswith("matroska"):
            self._container.seek(self._container.duration or 0)
        elif self._container.format.name != "flv":
            return
        ends = [
            float((stamp + (packet.duration or 0)) * packet.time_base)
            for packet in self._container.demux()
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None
        ]
        if max(ends, default=0) < promised - max(0.25, 1.5 / self.rate):
            raise BadRow(f"is truncated: it ends before the {promised:g} s that its header states")
        self._rewind()

    def _ends_as_its_format_does(self) -> bool:
        """For containers whose length FFmpeg takes from the frames that are left."""
        name, position = self._container.format.name, self._file.tell()
        self._file.seek(0 if name == "asf" else max(0, self._size - _EDGE))
        edge = self._file.read(_EDGE)
        self._file.seek(position)
        if name == "asf":
            _, _, properties = edge.partition(_ASF_PROPERTIES)
            return int.from_bytes(properties[24:32], "little") <= self._size
        if name == "ogg":  # The last page has the flag for a stream's end.
            return any(page[0] & 4 for page in edge.split(b"OggS\0")[1:][-1:] if page)
        if name == "gif":
            return edge.rstrip(b"\0\r\n").endswith(b"\0;")
        return name != "apng" or b"IEND" in edge

    def timeline(self) -> tuple[np.ndarray, float, float]:
        """When each frame appears (frames,), in ticks; the ticks a second; and the duration."""
        packets = [
            (p.pts if self._seekable or p.dts is None else p.dts, p.duration, p.is_keyframe)
            for p in self._container.demux(self._stream)
            if p.size and not p.is_discard
        ]
        if not packets:
            raise BadRow("has no frames")
        numbers = np.arange(len(packets))
        if len({stamp for stamp, _, _ in packets} - {None}) < len(packets):
            self._seekable = False  # Without a time for each frame, only their order is known.
            return numbers, self.rate, len(numbers) / self.rate
        packets.sort()
        self._stamps = [stamp for stamp, _, _ in packets]
        self._keys = [stamp for stamp, _, is_key in packets if is_key]
        unit = float(self._stream.time_base)
        times = (np.array(self._stamps) - self._stamps[0]) * unit
        for rate in (self.rate, float(self._stream.guessed_rate or self.rate)):
            if np.abs(times * rate - numbers).max() < 0.25:
                return numbers, rate, len(numbers) / rate
        duration = float(times[-1] + (packets[-1][1] or 0) * unit)
        ticks = np.rint(times * _VARIABLE_RATE).astype(int)
        return ticks, _VARIABLE_RATE, max(duration, (int(ticks[-1]) + 1) / _VARIABLE_RATE)

    def frames(self, wanted: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these ascending numbers, and its frame as uint8 (H, W, 3). Needs `timeline`."""
        decoded = self._by_seeking(wanted) if self._seekable else self._in_order(wanted)
        for number in wanted:
            if (frame := next(decoded, None)) is None:
                raise BadRow(f"is truncated or damaged: frame {number} can't be decoded")
            yield number, self._shown(frame)

    def _by_seeking(self, wanted: list[int]) -> Iterator[Any]:
        frames: Iterator[Any] = iter(())
        reached = None
        for number in wanted:
            stamp = self._sought = self._stamps[number]
            key = bisect_right(self._keys, stamp) - 1
            # Seek only if a keyframe lies before the next frame; otherwise decoding on is cheaper.
            if reached is None or (key >= 0 and self._keys[key] > reached):
                frames = self._decode_from(self._keys[key] if key >= 0 else self._stamps[0])
            frame = _advance(frames, stamp)
            if frame is None:  # Some files flag keyframes that decoding can't start from.
                frames = self._decode_from(self._stamps[0])
                frame = _advance(frames, stamp)
            if frame is None:
                return
            reached = stamp
            yield frame

    def _in_order(self, wanted: list[int]) -> Iterator[Any]:
        self._rewind()
        frames = islice(self._container.decode(self._stream), wanted[-1] + 1)
        return (frame for number, frame in enumerate(frames) if number in wanted)

    def _decode_from(self, stamp: int) -> Iterator[Any]:
        self._container.seek(stamp, stream=self._stream)
        codec = self._stream.cctx
        for packet in self._container.demux(self._stream):
            # No other frame needs a non-reference frame of H.264. In HEVC, a higher layer's may.
            if codec.name == "h264":
                unwanted = packet.pts is not None and packet.pts < self._sought
                codec.skip_frame = "NONREF" if unwanted else "DEFAULT"
            yield from packet.decode()

    def _shown(self, frame: Any) -> np.ndarray:
        """The frame as a player shows it: with square pixels, upright, and on white."""
        size = {"width": self.width, "height": self.height}
        if any(component.is_alpha for component in frame.format.components):
            pixels = np.asarray(on_white(Image.fromarray(frame.to_ndarray(format="rgba", **size))))
        else:
            pixels = frame.to_ndarray(format="rgb24", **size)
        return np.rot90(pixels, round(frame.rotation / 90))


def _advance(frames: Iterator[Any], stamp: int) -> Any:
    """Decodes up to the frame with this timestamp and returns it, or None if there is none."""
    frame = next((f for f in frames if f.pts is not None and f.pts >= stamp), None)
    return frame if frame is not None and frame.pts == stamp else None


@contextmanager
def open_video(source: str | bytes, settings: DataSettings) -> Iterator[VideoFile]:
    """Opens a video, checking its size and completeness. FFmpeg's errors become BadRow."""
    with open_reference(source, settings) as file:
        cause = "is truncated, or isn't a video file (playlists aren't followed)"
        try:
            with closing(VideoFile(file)) as video:
                cause = "is truncated or damaged"
                check_size(video.width, video.height, settings.limits)
                video.check_complete()
                yield video
        except (av.FFmpegError, OSError) as error:
            raise BadRow(f"{cause}: {error.strerror}") from None
