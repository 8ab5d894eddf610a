"""Ray 2.61: patches for the private cluster, and the internals that have no public form."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import psutil
from ray._common.utils import get_default_ray_temp_dir, get_system_memory
from ray._private import auto_init_hook, node, ray_constants, services, worker
from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader
from ray._private.state import available_resources_per_node
from ray._private.utils import get_num_cpus, get_used_memory, read_ray_address

__all__ = [
    "available_resources_per_node",
    "forbid_auto_init",
    "get_default_ray_temp_dir",
    "get_num_cpus",
    "memory_share_used",
    "private_cluster",
    "read_ray_address",
    "session_folder",
]

AGENT_PORTS = ("--metrics-agent-port", "--metrics_export_port", "--dashboard_agent_listen_port")


def memory_share_used() -> float:
    """Of the machine's memory, or of the container's. Ray kills workers at 0.95."""
    return get_used_memory() / get_system_memory()


def session_folder() -> str:
    return worker._global_node.get_session_dir_path()


def forbid_auto_init() -> None:
    """Makes a call after `ray.shutdown` raise, for the rest of this process.

    Ray would otherwise start a cluster, whose defaults contact outside hosts. The switch for
    this, RAY_ENABLE_AUTO_CONNECT, is read only when Ray is imported.
    """
    auto_init_hook.enable_auto_connect = False


@contextmanager
def private_cluster() -> Iterator[None]:
    """Inside, `ray.init` starts a cluster that contacts nothing but loopback."""
    with (
        # Otherwise Ray finds its own address by connecting a socket to a public DNS server.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The API server asks cloud metadata addresses where it runs, even with the dashboard and
        # usage statistics off. Nothing here needs that server.
        mock.patch.object(node.Node, "start_api_server", _skipped),
        # Nor does it scale or forward logs, and each of those processes takes a second to start.
        mock.patch.multiple(node.Node, start_monitor=_skipped, start_log_monitor=_skipped),
        _unawaited_agents(),
    ):
        # Ray keeps the first token that a process reads, and a second cluster would refuse it.
        tokens = AuthenticationTokenLoader.instance()
        tokens.reset_cache()
        try:
            yield
        finally:
            tokens.reset_cache()


def _skipped(*args: Any, **kwargs: Any) -> None:
    return None


@contextmanager
def _unawaited_agents() -> Iterator[None]:
    """The raylet aborts if an agent takes 15 s to report its port, as on a busy machine.

    No setting changes that time, but the raylet doesn't wait for a port that it is given.
    """
    start_raylet, start_process = services.start_raylet, services.start_ray_process

    def with_port(*args: Any, **options: Any) -> Any:
        return start_raylet(*args, **options | {"runtime_env_agent_port": port})

    def without_ports(command: list[str], kind: str, **options: Any) -> Any:
        if kind == ray_constants.PROCESS_TYPE_RAYLET:  # A flag's last value counts. -1 is unused.
            command = [*command, *(f"{flag}=-1" for flag in AGENT_PORTS)]
        return start_process(command, kind, **options)

    # While it is held, Linux lets the agent bind this port by number, and gives it to no other.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if not psutil.LINUX:
            holder.close()
        with mock.patch.multiple(services, start_raylet=with_port, start_ray_process=without_ports):
            yield
