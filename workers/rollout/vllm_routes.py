"""Has vLLM report the experts that it chose. Only a run that replays them imports this."""

from typing import Any

from vllm import envs

import rlvlm.compat.vllm_routes  # noqa: F401
from rlvlm.workers.sync import vllm_transfer

#: vLLM gets it by this name, so that each of its worker processes imports this module too.
WorkerExtension = vllm_transfer.WorkerExtension


def engine_arguments() -> dict[str, Any]:
    """vLLM keeps the routes beside its prefix cache, so a cached token has them too."""
    arguments: dict[str, Any] = {
        "enable_return_routed_experts": True,
        "worker_extension_cls": f"{__name__}.WorkerExtension",
    }
    if envs.VLLM_USE_V2_MODEL_RUNNER is False:  # The patch reads a step's routes as it ends.
        arguments["async_scheduling"] = False
    return arguments
