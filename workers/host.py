"""The thin Ray actor around an engine. It imports torch only once its threads are set."""

import importlib
import os
import socket
from datetime import timedelta
from typing import Any

import ray

RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


class Host:
    def __init__(self, threads: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import torch

        torch.set_num_threads(threads)
        self.engine: Any = None
        self.store: Any = None

    def listen(self) -> tuple[str, int]:
        """Opens the group's rendezvous on this node's own address, rather than on all."""
        from torch.distributed import TCPStore

        if self.store:
            return self.store.host, self.store.port
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        host, port = listener.getsockname()[:2]
        self.store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=RENDEZVOUS_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return host, port

    def join(self, address: tuple[str, int], rank: int, ranks: int) -> None:
        import torch

        if torch.distributed.is_initialized():
            return
        store = self.store or torch.distributed.TCPStore(*address, timeout=RENDEZVOUS_TIMEOUT)
        backend = "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)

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
