"""The arithmetic that a step can't avoid, and how fast this machine multiplies matrices."""

import tempfile
import time
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.readers.sources import open_rows
from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.settings.data import DataSettings, VideoSettings
from rlvlm.workers.runtime.hardware import local_device
from scripts.benchmarks.works import Work

# The backward pass counts as two.
PASSES = {"rollout": 1, "reference": 1, "update": 3}
# The first few products can run at half speed, which would double the share of the peak.
PEAK_S = 10


@torch.no_grad()
def needed_flops(work: Work) -> dict[str, float]:
    """By phase, with a prompt computed once in each pass. A token costs what the first does."""
    spec = ModelSpec(ModelSettings(work.model, processor=work.processor))
    data = DataSettings(video=VideoSettings(min_frames=2, max_frames=2))
    with tempfile.TemporaryDirectory() as scratch:
        rows = open_rows(str(work.write_rows(Path(scratch))), data, "data.train")
        encoded = PromptEncoder(spec, data).encode(rows[0]).prompt
    # The counter doesn't see inside the CPU's fused attention.
    model = WeightFiles(spec, None).load_model(torch.float32, attn_implementation="eager")
    ids = torch.tensor(encoded.ids)[None]
    with FlopCounterMode(display=False) as prompt:
        cache = model(ids, **encoded.media, logits_to_keep=1).past_key_values
    with FlopCounterMode(display=False) as token:
        model(ids[:, -1:], past_key_values=cache)
    with FlopCounterMode(display=False) as text:
        model(ids, logits_to_keep=1)
    completions = work.n * work.completion_tokens * token.get_total_flops()
    found = {}
    for phase, passes in PASSES.items():
        own = text if work.frozen and phase != "rollout" else prompt
        found[phase] = passes * work.prompts * (own.get_total_flops() + completions)
    return found | {"step": sum(found.values())}


def processor_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"


def peak_flops(dtype: torch.dtype) -> float:
    """The best of many large products."""
    device = local_device()
    side, best = 8192 if device.type == "cuda" else 2048, float("inf")
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    end = time.perf_counter() + PEAK_S
    while (start := time.perf_counter()) < end:
        float((matrix @ matrix)[0, 0])
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best
