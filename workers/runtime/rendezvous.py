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
        dist.init_process_group(
            "cuda:nccl,cpu:gloo" if torch.cuda.is_available() else "gloo",
            store=self._store(),
            rank=self.rank,
            world_size=self.ranks,
            timeout=timedelta(seconds=self.timeout_s),
        )

    def join_apart(self, device: torch.device) -> Any:
        """Joins a process group that is independent of the default one."""
        timeout = timedelta(seconds=self.timeout_s)
        if device.type != "cuda":
            return dist.ProcessGroupGloo(self._store(), self.rank, self.ranks, timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return dist.ProcessGroupNCCL(self._store(), self.rank, self.ranks, options)

    def _store(self) -> dist.Store:
        if isinstance(self.address, str):
            store: dist.Store = dist.FileStore(self.address)
        else:
            store = dist.TCPStore(self.address[0], self.address[1])
        store.set_timeout(timedelta(seconds=self.timeout_s))
        return store
