"""vLLM 0.32 returns routed experts only from its newer runner, which needs Triton.

This gives the older runner the same connector, which does the capturing and the storing.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.platforms import current_platform

import rlvlm.compat.vllm  # noqa: F401  # Its patch of the CPU's runner lies under these.

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner as Runner
else:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as Runner

_verify = VllmConfig._verify_aux_output_compatibility
_initialize, _execute, _sample = (
    Runner.initialize_kv_cache,
    Runner.execute_model,
    Runner.sample_tokens,
)


def _verify_either_runner(config: Any) -> None:
    if config.aux_output_config.enabled and not config.use_v2_model_runner:
        if config.scheduler_config.async_scheduling or config.speculative_config:
            raise ValueError(
                "Its older runner reports experts only with async_scheduling=false, "
                "and without speculative decoding."
            )
        config = SimpleNamespace(**vars(config), use_v2_model_runner=True)
    _verify(config)


def _initialize_kv_cache(runner: Any, cache: Any, is_profiling: bool = False, **named: Any) -> None:
    """This comes before CUDA graphs are captured, so they record the experts too."""
    _initialize(runner, cache, is_profiling, **named)
    if runner.vllm_config.aux_output_config.enabled and not is_profiling:
        runner.routes = get_aux_output_connector(runner.get_model(), runner.vllm_config, cache)


def _execute_model(runner: Any, scheduled: Any, *args: Any, **named: Any) -> Any:
    if runner.routes:
        runner.routes.begin_step(scheduled.aux_output_connector_metadata)
    return _execute(runner, scheduled, *args, **named)


def _sample_tokens(runner: Any, *args: Any) -> Any:
    if not (runner.routes and runner.execute_model_state):
        return _sample(runner, *args)
    batch = runner.input_batch
    fed = SimpleNamespace(
        req_ids=batch.req_ids,
        query_start_loc_np=runner.query_start_loc.np.copy(),
        num_computed_tokens_np=batch.num_computed_tokens_cpu[: batch.num_reqs].copy(),
    )
    pending, output = runner.routes.prepare_output(fed), _sample(runner, *args)
    if pending:  # Only on the first rank.
        pending.routed_experts = pending.routed_experts_gpu.cpu().numpy()
        pending.num_sampled = np.array([len(ids) for ids in output.sampled_token_ids])
        pending.num_rejected = np.zeros_like(pending.num_sampled)
        output.aux_output_connector_output = pending.process_output()
    return output


VllmConfig._verify_aux_output_compatibility = _verify_either_runner
Runner.routes = None
Runner.initialize_kv_cache = _initialize_kv_cache
Runner.execute_model = _execute_model
Runner.sample_tokens = _sample_tokens
