"""The thin Ray actor around an engine. It imports torch only once its threads are set."""

import gc
import gzip
import os
import pkgutil
import tempfile
from pathlib import Path
from typing import Any

import ray

from rlvlm.compat.ray import session_folder


class Worker:
    def __init__(self, threads: int, folder: Path, gpus: str | None = None) -> None:
        if folder.is_dir():  # The driver's, so that relative paths mean the same here.
            os.chdir(folder)
        if gpus:  # A tensor-parallel replica uses more than the one that Ray gave it.
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        if "OMP_NUM_THREADS" not in ray.get_runtime_context().runtime_env.get("env_vars", {}):
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
            os.environ["OMP_NUM_THREADS"] = str(min(threads, cores))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # Workers are killed rather than closed, so their scratch files go with Ray's own.
        tempfile.tempdir = session_folder()
        gc.disable()  # Until `start`: it would spend a sixth of the imports' time on nothing.
        import torch

        from rlvlm.compat.torch import avoid_cudnn_attention

        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        avoid_cudnn_attention()
        self.engine: Any = None
        self._servers: list[Any] = []
        self._profiler: Any = None

    def where(self) -> str:
        return f"process {os.getpid()} on {ray.util.get_node_ip_address()}"

    def sees(self, path: Path) -> bool:
        return path.exists()

    def listen(self) -> Any:
        """The address of a new rendezvous."""
        from rlvlm.workers.runtime.rendezvous import listen

        address, server = listen(ray.util.get_node_ip_address())
        self._servers.append(server)
        return address

    def join(self, address: Any, rank: int, ranks: int, timeout_s: float) -> None:
        import torch.distributed as dist

        from rlvlm.workers.runtime.rendezvous import Member

        if not dist.is_initialized():
            Member(address, rank, ranks, timeout_s).join_world()

    def start(self, engine: str, *args: Any) -> None:
        """`engine` is `module:Class`, so that only this process imports it."""
        engine_class = pkgutil.resolve_name(engine)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        self.engine = engine_class(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.engine, method)(*map(_with_media, args))

    def start_profile(self) -> None:
        from torch.profiler import profile

        self._profiler = profile(record_shapes=True)
        self._profiler.start()

    def stop_profile(self) -> bytes:
        """A gzipped Chrome trace; empty if this worker is a replacement, which has none."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return b""
        profiler.stop()
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(f"{scratch}/trace.json")
            return gzip.compress(Path(scratch, "trace.json").read_bytes(), 1)


def _with_media(value: Any) -> Any:
    """The driver sends references to media; each worker fetches those of its own rows."""
    from tensordict import TensorDict

    from rlvlm.batch import collate, rows_of

    if not isinstance(value, TensorDict):
        return value
    rows = rows_of(value)
    held = [(row, name) for row in rows for name in row if isinstance(row[name], ray.ObjectRef)]
    for (row, name), media in zip(held, ray.get([row[name] for row, name in held]), strict=True):
        row[name] = media
    return collate(rows)
