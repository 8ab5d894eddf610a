"""Functions that run inside a Megatron worker, each with that worker as its first argument."""

import ctypes
import re
from functools import partial
from pathlib import Path

import ray

from tests.engines import save_checkpoint


def on_each(group, probe, *args):
    return ray.get([worker.__ray_call__.remote(probe, *args) for worker in group.workers])


def save_format_1(worker, folder):
    """Megatron's own checkpoint, gathered on the host, as format 1 has it."""
    from megatron.core import dist_checkpointing

    from rlvlm.workers.training.megatron.checkpoint import parts

    engine, layout = worker.engine, {"distrib_optim_fully_reshardable_mem_efficient": True}
    state = {"model": engine.stage.sharded_state_dict()}
    for index, part in enumerate(parts(engine.optimizer)):
        if held := part.sharded_param_state_fully_reshardable(state["model"], False, layout):
            state[f"optimizer{index}"] = held
    dist_checkpointing.save(state, str(folder))
    (folder / "updates.json").write_text(str(engine.optimizer_steps))


def take_transformer_engines_names(worker):
    """Its layers keep the norm before the experts under the norm's own name."""
    for layer in worker.engine.stage.decoder.layers:
        layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)


def load_weights(worker, folder):
    worker.engine.load_checkpoint(folder, optimizer=False)


def save(worker, folder):
    save_checkpoint(worker.engine, folder)


def load(worker, folder):
    worker.engine.load_checkpoint(folder)


def make_moments(worker):
    """As an update would, which in bf16 takes minutes on some CPUs."""
    for part in worker.engine.optimizer.chained_optimizers:
        part.init_state_fn(part.optimizer, part.config)


def extra_memory(worker, probe, folder):
    """How far the resident memory rises during the call, as a share of this rank's own state."""

    def resident(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    engine = worker.engine
    own = sum(tensor.nbytes for tensor in (*engine._parameters(), *engine._optimizer_state()))
    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed but kept would hide new use.
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = resident("VmRSS")
    probe(worker, folder)
    return (resident("VmHWM") - before) / own


def watch_dispatches(worker):
    """Notes each token's experts where they are handed to the dispatcher."""
    worker.dispatched = []

    def noting(preprocess, hidden, routing_map, *args, **kwargs):
        worker.dispatched.append(routing_map.nonzero()[:, 1].view(len(routing_map), -1))
        return preprocess(hidden, routing_map, *args, **kwargs)

    for layer in worker.engine.stage.decoder.layers:
        dispatcher = layer.mlp.token_dispatcher
        dispatcher.dispatch_preprocess = partial(noting, dispatcher.dispatch_preprocess)


def dispatched(worker):
    found, worker.dispatched = worker.dispatched, []
    return found
