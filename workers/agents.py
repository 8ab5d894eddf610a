"""Keeps a private Ray from waiting for its agents.

Ray 2.61's raylet aborts if an agent takes 15 s to name its port, as on a busy machine or a slow
file system. No setting changes that time, but it waits for no port that it is given.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import psutil
from ray._private import ray_constants, services

# The dashboard agent's ports, marked as unused: a private Ray has no dashboard.
NO_PORTS = [
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
]


@contextmanager
def unawaited_agents() -> Iterator[None]:
    start_raylet, start_process = services.start_raylet, services.start_ray_process

    def with_port(*args: Any, **options: Any) -> Any:
        return start_raylet(*args, **options | {"runtime_env_agent_port": port})

    def without_ports(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*command, *NO_PORTS]  # A flag's last value counts.
        return start_process(command, kind, **options)

    with (
        _reserved_port() as port,
        mock.patch.multiple(services, start_raylet=with_port, start_ray_process=without_ports),
    ):
        yield


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Linux lets a server bind it by number, and gives it to none that asks for any free port."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if not psutil.LINUX:
            holder.close()
        yield port
