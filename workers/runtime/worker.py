"""The thin Ray actor around an engine. It imports torch only once its threads are set."""

import faulthandler
import gc
import gzip
import os
import pkgutil
import signal
import tempfile
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from rlvlm.compat.ray import memory_share_used, session_folder
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.network import resolved, use_address
from rlvlm.workers.runtime.sockets import LONGEST_RAY_ROOT, short_path, shorten_temporary_folders


@dataclass(frozen=True)
class Process:
    pid: int
    address: str
    #: Ray's id of its node.
    node: str

    def __str__(self) -> str:
        return f"process {self.pid} on {self.address}"


@contextmanager
def _logging_errors() -> Iterator[None]:
    """Ray sends an error to the driver, and writes nothing of it to the worker's log."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        raise


class Parcel(ABC):
    """An argument that travels in a compact form. The worker unpacks it for its engine."""

    @abstractmethod
    def unpack(self, kept: dict[Any, Any]) -> Any:
        """`kept` is the worker's own, for what later parcels leave out."""


class Worker:
    def __init__(
        self, threads: int, folder: Path, gpus: str | None = None, log: WorkerLog | None = None
    ) -> None:
        if log:
            log.capture()
        faulthandler.register(signal.SIGUSR1, file=2)
        use_address(ray.util.get_node_ip_address())
        if folder.is_dir():  # The driver's folder, so that relative paths mean the same here.
            os.chdir(folder)
        if gpus:  # A tensor-parallel replica uses more GPUs than the one that Ray gave it.
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        if "OMP_NUM_THREADS" not in ray.get_runtime_context().runtime_env.get("env_vars", {}):
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
            os.environ["OMP_NUM_THREADS"] = str(min(threads, cores))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        shorten_temporary_folders()
        # Workers are killed rather than closed, so their scratch files go with Ray's own.
        session = Path(session_folder())
        tempfile.tempdir = str(short_path(session.parent, LONGEST_RAY_ROOT) / session.name)
        gc.disable()  # Until `start`, since collecting takes a sixth of the imports' time.
        import torch

        import rlvlm.batch
        import rlvlm.models.spec  # noqa: F401 (engines need these, and the driver may still be busy)
        from rlvlm.compat.cpu_attention import speed_up_tower_attention
        from rlvlm.compat.torch import configure_cudnn

        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        configure_cudnn()
        speed_up_tower_attention()
        self.engine: Any = None
        self._servers: list[Any] = []
        self._profiler: Any = None

    def where(self) -> Process:
        node = ray.get_runtime_context().get_node_id()
        return Process(os.getpid(), ray.util.get_node_ip_address(), node)

    def sees(self, path: Path) -> bool:
        return path.exists()

    def copy_here(self, *objects: Any) -> tuple[Any, ...]:
        """Gives None, for the caller to await, and then each object as a new one of this node.

        Fetching them would not be enough, since Ray may evict any copy but the first.
        """
        return None, *objects

    def listen(self) -> Any:
        """The address of a new rendezvous."""
        from rlvlm.workers.runtime.rendezvous import listen

        address, server = listen(resolved(ray.util.get_node_ip_address()))
        self._servers.append(server)
        return address

    def join(self, address: Any, rank: int, ranks: int, timeout_s: float) -> None:
        import torch.distributed as dist

        from rlvlm.workers.runtime.rendezvous import Member

        if not dist.is_initialized():
            with _logging_errors():
                Member(address, rank, ranks, timeout_s).join_world()

    def start(self, engine: str, *args: Any) -> None:
        """`engine` is `module:Class`, so that only this process imports it."""
        from rlvlm.workers.runtime.allocator import return_freed_memory, return_memory_when_short

        engine_class = pkgutil.resolve_name(engine)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        with _logging_errors():
            self.engine = engine_class(*args)
        self._kept: dict[Any, Any] = {}
        return_freed_memory()  # Nothing would use again what loading has left behind.
        return_memory_when_short(memory_share_used)

    def call(self, method: str, *args: Any, **named: Any) -> Any:
        with _logging_errors():
            unpacked = [arg.unpack(self._kept) if isinstance(arg, Parcel) else arg for arg in args]
            result = getattr(self.engine, method)(*unpacked, **named)
        return result.numpy() if hasattr(result, "numpy") else result  # Ray is slow with tensors.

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
