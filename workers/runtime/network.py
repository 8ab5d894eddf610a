"""Tells gloo, NCCL and vLLM how other nodes reach this one."""

import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def use_address(host: str) -> None:
    """Every group that this process and its children form will use the interface of `host`.

    Left alone, gloo binds what the machine's name resolves to, which is 127.0.1.1 on Ubuntu. NCCL
    guesses an interface, and vLLM looks for a route to a public DNS server.
    """
    address = resolved(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("VLLM_HOST_IP", address)
            set_nccl_default("NCCL_SOCKET_IFNAME", f"={name}")  # Without =, eth1 matches eth10.


def resolved(host: str) -> str:
    """Ray's address is whatever `--node-ip-address` was given, which may be a name."""
    found = socket.getaddrinfo(host, None)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def set_nccl_default(name: str, value: str) -> None:
    """Yields to NCCL's own files too, which a variable would override."""
    for file in (os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"):
        with suppress(OSError):
            if re.search(f"^{name}=", Path(file).expanduser().read_text(), re.M):
                return
    os.environ.setdefault(name, value)
