"""Starts vLLM's own server, or transformers', on this worker's GPUs."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any

import torch

from rlvlm.rewards.extras import Server
from rlvlm.rewards.judge_settings import JudgeSettings
from rlvlm.workers.judge.serve import KEY_VARIABLE


@dataclass
class JudgeSetup:
    judge: JudgeSettings
    dtype: torch.dtype
    on_cpu: bool
    trust_remote_code: bool = False


class JudgeEngine:
    def __init__(self, engine: str, setup: JudgeSetup, host: str) -> None:
        """Returns once the server answers, or has ended. `host` is this node's address."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as probe:
            port = probe.getsockname()[1]
        path, key = os.path.expanduser(str(setup.judge.path)), secrets.token_hex(16)  # noqa: PTH111
        options: dict[str, Any] = {"dtype": str(setup.dtype).removeprefix("torch.")}
        options |= {"trust_remote_code": True} if setup.trust_remote_code else {}
        server = ["transformers.cli.transformers", "serve", path]
        if engine == "vllm":  # What `vllm serve` runs. That command fails in some builds.
            server = ["vllm.entrypoints.launchers.api_server.entry", f"--model={path}"]
            options |= _for_vllm(setup)
        options |= setup.judge.engine_kwargs | {"host": host, "port": port}
        environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        environment["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"  # transformers' would go online.
        # FlashInfer compiles its sampler on first use, which needs nvcc and ninja.
        environment["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        if setup.on_cpu:  # Compiling needs a C++ compiler, and other roles need the cores too.
            environment |= {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        environment |= os.environ | {KEY_VARIABLE: key, "PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
        self._lifeline, keepers_end = socket.socketpair()
        with keepers_end:
            launch = [sys.executable, "-m", "rlvlm.workers.judge.launch", str(keepers_end.fileno())]
            self._process = subprocess.Popen(
                [*launch, *server, *_flags(options)],
                env=environment,
                pass_fds=[keepers_end.fileno()],
            )
        where = f"[{host}]" if ":" in host else host
        slow = setup.on_cpu or engine != "vllm"
        self._server = Server(f"http://{where}:{port}/v1", key, path, slow)
        while self.address() and not _is_healthy(host, port, key):
            time.sleep(0.5)

    def address(self) -> Server | None:
        """None once the server has ended."""
        return self._server if self._process.poll() is None else None

    def hold(self, parts: Collection[str]) -> None:
        """Its GPUs are its own, since it works while the rollout does."""


def _for_vllm(setup: JudgeSetup) -> dict[str, Any]:
    options = {"tensor_parallel_size": setup.judge.tensor_parallel, "generation_config": "vllm"}
    options["max_model_len"] = "auto"  # As much of its context as the cache holds.
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30}
    return options | on_cpu if setup.on_cpu else options


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        if isinstance(value, bool):
            flags.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            flags.append(f"--{name.replace('_', '-')}={text}")
    return flags


def _is_healthy(host: str, port: int, key: str) -> bool:
    connection = HTTPConnection(host, port, timeout=5)
    try:
        with suppress(OSError, HTTPException):
            connection.request("GET", "/health", headers={"Authorization": f"Bearer {key}"})
            return connection.getresponse().status == 200
        return False
    finally:
        connection.close()
