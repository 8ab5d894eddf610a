"""Measures what a long, large clip takes in Ray's object store, as a run with vLLM prepares it."""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import ray
import torch
from ray.experimental import get_local_object_locations

from rlvlm.data.readers.sources import open_rows
from rlvlm.workers.data.engine import MEDIA, RAW_MEDIA, DataEngine, attach_media
from rlvlm.workers.runtime.client import Client
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.placement import start_local_workers
from tests import tiny
from tests.engines import settings_for
from tests.rows import picture

SECONDS, RATE, WIDTH, HEIGHT = 60, 30, 1920, 1080
#: Qwen3-VL's own patches, and about 220 tokens for a pair of frames, which fits a default prompt.
PROCESSOR = "{patch_size:16,size:{shortest_edge:4096,longest_edge:25165824},max_pixels:230400}"
FORMS = [MEDIA, RAW_MEDIA]


def measure_clip() -> None:
    with TemporaryDirectory() as scratch, connected(), ExitStack() as cleanup:
        data = Client[DataEngine]("data", start_local_workers(1, cleanup), 600)
        model = tiny.build("qwen3_vl", Path(scratch, "model"))
        settings = settings_for(model, f"model.processor={PROCESSOR}")
        given = "rlvlm.workers.data.engine:DataEngine", settings, torch.bfloat16, FORMS
        (starting,) = data.each(lambda worker: worker.start.remote(*given))
        record = {"prompt": "What happens?", "videos": [_write_clip(Path(scratch, "clip.mp4"))]}
        row = open_rows([record], settings.data, "data.train")[0]
        wait(starting.result())

        start = time.perf_counter()
        result, *media = data.send_split(0, 1 + len(FORMS), DataEngine.prepare, row)
        prompt = wait(result.result()).prompt
        seconds = time.perf_counter() - start
        attach_media(prompt, dict(zip(FORMS, (call.ref for call in media), strict=True)))
        places = get_local_object_locations([call.ref for call in (result, *media)])
        stored = sum(place["object_size"] for place in places.values())
        tensors = ray.get(prompt.media)
    processed = sum(tensor.nbytes for tensor in tensors.values())
    frames = 2 * int(tensors["video_grid_thw"][0, 0])
    print(f"\nclip: {SECONDS} s at {WIDTH}x{HEIGHT}, as {frames} frames, {len(prompt.ids)} tokens")
    print(
        f"{stored / 1e6:.1f} MB in the object store: {stored / processed:.2f} times the "
        f"{processed / 1e6:.1f} MB that it is when processed, in bfloat16"
    )
    print(f"{frames * WIDTH * HEIGHT * 3 / 1e6:.1f} MB as native frames")
    print(f"{seconds:.1f} s to decode and process")


def _write_clip(path: Path) -> Path:
    """A pan across a picture, in H.264 with x264's usual keyframes and B-frames."""
    scene = av.VideoFrame.from_image(picture(0, (WIDTH, HEIGHT))).to_ndarray(format="yuv420p")
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE)
        stream.options = {"preset": "ultrafast", "x264-params": "bframes=3:b-pyramid=normal"}
        stream.width, stream.height = WIDTH, HEIGHT
        for number in range(SECONDS * RATE):
            moved = np.roll(scene, number, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(moved, format="yuv420p")))
        container.mux(stream.encode())
    return path
