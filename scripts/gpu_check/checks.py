"""Each check gives what it found, and whether that is right."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from rlvlm.batch import by_episode, rows_of, set_tokens
from rlvlm.models.forward.features import blanked
from rlvlm.models.forward.made_up import RandomWeights, random_batch, random_prompt
from rlvlm.models.forward.pictures import per_token
from rlvlm.models.forward.routing import Replay
from rlvlm.models.structure import frozen_parameters
from rlvlm.weights import Weight, whole
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.offload import local
from rlvlm.workers.sync.buckets import Bucket, Receiver
from rlvlm.workers.training.checkpoint_files import complete
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.fsdp import FsdpEngine
from scripts.gpu_check.models import Sizes, batch_for

Finding = tuple[str, bool]


def other_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def seconds(work: Callable[[], Any]) -> float:
    """An engine's calls end by waiting for the GPU, except for the optimizer's last kernels."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


class _KeepingGradients(FsdpEngine):
    def _clip_gradients(self) -> float:
        self.gradient = torch.cat([whole(p.grad).flatten() for p in self.trained])
        return super()._clip_gradients()


class _Sharded(_KeepingGradients):
    always_shards = True


def gradients(setup: TrainingSetup, sizes: Sizes, sharded: bool = False) -> Finding:
    """The engine's, against those of plain sequences in transformers' own model, in fp32."""
    engine = (_Sharded if sharded else _KeepingGradients)(setup)
    if not engine.shares_prompts:
        return " ".join(engine.notes), False
    _fix_routes(engine.model, engine)
    engine.update(batch := batch_for(engine.spec, sizes), 0.0)
    if setup.actor.compile and (counters["graph_break"] or not counters["stats"]["unique_graphs"]):
        return f"its layers did not compile whole: {[*counters['graph_break']]}", False
    exact = _plain_gradient(engine, batch, torch.float32)
    error = float((engine.gradient - exact).norm() / exact.norm())
    if sizes.dtype == torch.float32:
        return f"off by {error:.1e}", error < 1e-4
    usual = float((_plain_gradient(engine, batch, sizes.dtype) - exact).norm() / exact.norm())
    return f"off by {error:.1e}; plain bf16 is by {usual:.1e}", error < 2 * usual


def _fix_routes(model: Any, engine: FsdpEngine) -> None:
    """In bf16, a token's id picks its experts. Rounding would pick others, and drown any fault."""
    text = model.config.get_text_config()
    if engine.setup.dtype == torch.float32 or not getattr(text, "num_experts", 0):
        return
    replay = Replay(model)
    shifts = torch.arange(text.num_hidden_layers)[:, None] + torch.arange(text.num_experts_per_tok)

    def route(_: Any, args: tuple[Tensor]) -> None:
        ids = blanked(args[0].cpu(), engine.spec).reshape(-1, 1, 1)
        replay.use(((ids + shifts) % text.num_experts).to(engine.device))

    model.get_input_embeddings().register_forward_pre_hook(route)


def _plain_gradient(engine: FsdpEngine, batch: Any, dtype: torch.dtype) -> Tensor:
    model, device = RandomWeights(engine.spec).stock_model(dtype).to(engine.device), engine.device
    _fix_routes(model, engine)
    fields = (by_episode(batch, name) for name in ("completion_ids", "advantages", "loss_weights"))
    total, frozen = torch.zeros_like(engine.gradient), frozen_parameters(model, engine.setup.model)
    trained = [weight for weight in model.parameters() if weight not in frozen]
    for row, *group in zip(rows_of(batch), *fields, strict=True):
        prompt = row["input_ids"][: row["tree"].nodes[0].length]
        for completion, advantages, weights in zip(*group, strict=True):
            ids = torch.cat([prompt, completion]).long()[None]
            inputs = row["multi_modal_inputs"].get(0, {}) | {"input_ids": ids}
            types = (ids == model.config.image_token_id).long()
            inputs |= dict.fromkeys(filter(per_token, inputs), types)
            logits = model(**{name: value.to(device) for name, value in inputs.items()}).logits
            logits = logits[0, -len(completion) - 1 : -1].float()
            logits[:, engine.spec.banned_ids] = -torch.inf
            chosen = logits.log_softmax(-1).gather(1, completion.long().to(device)[:, None])
            loss = -(chosen[:, 0] * (advantages * weights).to(device)).sum()
            found = torch.autograd.grad(loss, trained, materialize_grads=True)
            total += torch.cat([part.flatten() for part in found])
    return total


def same_without_gradients(engine: FsdpEngine) -> Finding:
    """Kernels take other paths then. The second completion leaves a block with only one query."""
    prompt = random_prompt(engine.spec, 60, 0, engine.setup.dtype)
    batch = random_batch(engine.spec, [(prompt, [5, 34])])
    set_tokens(batch, "rollout_log_probs", engine.log_probs(batch))
    gap = engine.update(batch, 0.0)["mismatch"]
    return f"its log-probs differ by {gap:.1e} in all", gap < 1e-3


def offload(engine: FsdpEngine) -> Finding:
    """The second round shows the speed, since the first one pins the host's memory."""
    tensors = [local(t).detach() for part in engine.offload.parts.values() for t in part()]
    before, size = _sums(tensors), sum(tensor.nbytes for tensor in tensors)
    for _ in range(2):
        out = seconds(lambda: engine.hold(()))
        left = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        left = torch.cuda.memory_reserved() if torch.cuda.is_available() else left
        back = seconds(lambda: engine.hold({"weights", "optimizer"}))
    found = f"{size / 1e9:.3g} GB out in {out:.2f} s, back in {back:.2f} s; {left / 1e9:.2f} stayed"
    return found, _sums(tensors) == before and left < 0.1 * size


def ipc(engine: FsdpEngine) -> Finding:
    """Every weight goes to another process, as in a sync."""
    expected, received, size = _sums([weight.tensor for weight in engine.weights()]), [], 0
    with other_process() as receiver:
        engine.begin_export(2**28, "ipc")
        while bucket := engine.next_bucket()[0]:
            received += receiver.submit(_received, bucket).result()
            size += bucket.size
        engine.end_export()
    return f"{len(received)} weights, {size / 1e9:.3g} GB", received == expected


def checkpoint(engine: FsdpEngine, batch: Any, folder: Path) -> Finding:
    """An update changes the weights during the write, and loading must bring the old ones back."""
    before, began = _sums([weight.tensor for weight in engine.weights()]), time.perf_counter()
    folder.mkdir()
    stall = seconds(lambda: engine.begin_checkpoint(folder))
    engine.update(batch, 1e-2)
    while not (file := engine.checkpoint_file()):
        time.sleep(0.01)
    took = time.perf_counter() - began
    complete(folder, [file])
    engine.load_checkpoint(folder)
    is_back = _sums([weight.tensor for weight in engine.weights()]) == before
    return f"training waited {stall:.2f} s, and it was written in {took:.2f} s", is_back


def _received(bucket: Bucket) -> list[int]:
    weights: list[Weight] = Receiver(local_device()).open(bucket)
    return _sums([weight.tensor for weight in weights])


def _sums(tensors: list[Tensor]) -> list[int]:
    """Of their bits, so that the order of adding doesn't matter."""
    return [int(tensor.flatten().view(torch.int16).sum()) for tensor in tensors]
