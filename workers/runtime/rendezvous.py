"""Where the processes of a `torch.distributed` group find each other."""

import ipaddress
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rlvlm.workers.runtime.hardware import local_device

#: A file, or a host and port.
Address = str | tuple[str, int]


def listen(host: str) -> tuple[Address, Any]:
    """A new address, and its server, which the caller must keep."""
    if ipaddress.ip_address(host).is_loopback:
        # torch 2.13's TCPStore asks the DNS server for the name of even a loopback address.
        return str(Path(tempfile.mkdtemp(), "rendezvous")), None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)  # TCPStore binds every address.
    port = listener.getsockname()[1]
    options = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
    return (host, port), dist.TCPStore(host, port, **options)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Member:
    """One process's place in a group."""

    address: Address
    rank: int
    ranks: int
    timeout_s: float

    def join_world(self) -> None:
        device = local_device()
        dist.init_process_group(
            "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo",
            store=self._store(),
            rank=self.rank,
            world_size=self.ranks,
            timeout=timedelta(seconds=self.timeout_s),
        )
        _connect(dist.group.WORLD, device)

    def join_apart(self, device: torch.device) -> Any:
        """Joins a process group that is independent of the default one."""
        timeout = timedelta(seconds=self.timeout_s)
        group: Any
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            group = dist.ProcessGroupNCCL(self._store(), self.rank, self.ranks, options)
        else:
            group = dist.ProcessGroupGloo(self._store(), self.rank, self.ranks, timeout)
        _connect(group, device)
        return group

    def _store(self) -> dist.Store:
        if isinstance(self.address, str):
            store: dist.Store = dist.FileStore(self.address)
        else:
            store = dist.TCPStore(self.address[0], self.address[1])
        store.set_timeout(timedelta(seconds=self.timeout_s))
        return store


def _connect(group: Any, device: torch.device) -> None:
    """NCCL connects at its first collective. A bad network must show now, and not in a step."""
    probe = torch.zeros(1, device=device)
    group.allreduce([probe]).wait()
    probe.item()  # On a GPU, `wait` returns at once.
