"""Joins a Ray cluster, or starts a private one that talks to nothing but loopback."""

import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil
import ray

from rlvlm.compat.ray import (
    forbid_auto_init,
    get_default_ray_temp_dir,
    private_cluster,
    read_ray_address,
)
from rlvlm.errors import UserError
from rlvlm.progress import doing
from rlvlm.workers.runtime.sockets import LONGEST_RAY_ROOT, short_path

# For the private Ray only. On a real cluster these would cut the nodes off from each other.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

#: The connection that rlvlm has made, if any, and how many callers are inside `connected`.
_connection, _callers = ExitStack(), 0


@contextmanager
def connected() -> Iterator[None]:
    """Inside, Ray is up. A connection that the user made is used, and left open.

    Sessions that overlap share one connection, and the last to leave ends it.
    """
    global _callers
    forbid_auto_init()
    _callers += 1
    try:
        if not ray.is_initialized():
            _connection.close()  # The user may have shut Ray down under an open session.
            with doing("starting Ray"):
                _connection.enter_context(_new_connection())
        yield
    finally:
        _callers -= 1
        if not _callers:
            _connection.close()


@contextmanager
def _new_connection() -> Iterator[None]:
    with ExitStack() as stack:
        address, options = _running_cluster(), {}
        if address is None:
            # A token from the environment keeps Ray from writing one into the home folder.
            defaults = LOOPBACK_ONLY | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
            stack.enter_context(mock.patch.dict(os.environ, defaults | dict(os.environ)))
            stack.enter_context(private_cluster())
            options["_temp_dir"] = str(short_path(get_default_ray_temp_dir(), LONGEST_RAY_ROOT))
        stack.callback(ray.shutdown)
        try:
            with _deaf_to_sigterm():
                ray.init(
                    address or "local",
                    # Ray would count Apple's GPU, which rlvlm can't use.
                    num_gpus=0 if psutil.MACOS and not address else None,
                    include_dashboard=None if address else False,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                    **options,
                )
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Ray can't be reached at {address or 'loopback'}: {error}") from error
        yield


@contextmanager
def _deaf_to_sigterm() -> Iterator[None]:
    """Ray's processes inherit the mask. Slurm and a terminal signal all, and a save needs them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _running_cluster() -> str | None:
    """The one that RAY_ADDRESS names, as under `ray job submit`, or that `ray start` left here."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    if address := read_ray_address():
        host, _, port = address.rpartition(":")
        # The file outlives a cluster that was killed.
        with suppress(OSError), socket.create_connection((host, int(port)), timeout=2):
            return address
    return None
