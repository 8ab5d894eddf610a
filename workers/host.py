"""The thin Ray actor around an engine. It imports torch only once its threads are set."""

import importlib
import ipaddress
import os
import socket
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray

RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


class Host:
    def __init__(self, threads: int, folder: Path) -> None:
        if folder.is_dir():  # The driver's, so that relative paths mean the same here.
            os.chdir(folder)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        # Workers are killed rather than closed, so their scratch files go with Ray's own.
        tempfile.tempdir = ray._private.worker._global_node.get_session_dir_path()
        import torch

        torch.set_num_threads(threads)
        self.engine: Any = None
        self.store: Any = None

    def listen(self) -> str | tuple[str, int]:
        """Opens the group's rendezvous, and gives its file or address."""
        from torch.distributed import TCPStore

        host = ray.util.get_node_ip_address()
        if ipaddress.ip_address(host).is_loopback:
            # torch 2.13's TCPStore asks the DNS server for the name of even a loopback address.
            return str(Path(tempfile.mkdtemp(), "rendezvous"))
        if self.store is None:
            listener = socket.create_server((host, 0))  # By itself it would listen on all.
            self.store = TCPStore(
                host,
                listener.getsockname()[1],
                is_master=True,
                timeout=RENDEZVOUS_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        return host, self.store.port

    def join(self, address: str | tuple[str, int], rank: int, ranks: int) -> None:
        import torch
        import torch.distributed as dist

        if dist.is_initialized():
            return
        if isinstance(address, str):
            self.store = dist.FileStore(address, ranks)
        elif self.store is None:
            self.store = dist.TCPStore(address[0], address[1], timeout=RENDEZVOUS_TIMEOUT)
        backend = "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=self.store, rank=rank, world_size=ranks)

    def start(self, engine: str, *args: Any) -> None:
        """`engine` is `module:Class`, so that only this process imports it."""
        module, _, name = engine.partition(":")
        self.engine = getattr(importlib.import_module(module), name)(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.engine, method)(*map(_with_media, args))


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
