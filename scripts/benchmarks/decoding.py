"""Times the transformers engine with all groups submitted together, and with one at a time."""

import time

import torch

from rlvlm.episode import Segment
from rlvlm.settings import ModelSettings, RolloutSettings, Sampling
from rlvlm.workers.rollout.engine import Request, RolloutSetup
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from scripts.benchmarks.works import SMOLLM
from tests.engines import to_the_end

PROMPT_TOKENS, N, COMPLETION_TOKENS = (16, 24, 32, 48, 64, 96, 128, 256), 4, 32


def time_decoding() -> None:
    longest = max(PROMPT_TOKENS) + COMPLETION_TOKENS
    setup = RolloutSetup(ModelSettings(SMOLLM), RolloutSettings(), torch.float32, longest)
    engine = TransformersEngine(setup)
    sampling = Sampling(N, 1.0, max_tokens=COMPLETION_TOKENS, ignore_eos=True)
    requests = [Request(_prompt(tokens), sampling, tokens, 0) for tokens in PROMPT_TOKENS]
    print(
        f"\ndecoding: {len(requests)} × {N} completions of {COMPLETION_TOKENS} tokens, "
        f"after prompts of {min(PROMPT_TOKENS)} to {max(PROMPT_TOKENS)}"
    )
    to_the_end(engine, requests[:1])  # To warm up.
    taken = []
    for name, calls in (("together", [requests]), ("one by one", [[own] for own in requests])):
        start = time.perf_counter()
        for call in calls:
            to_the_end(engine, call)
        taken.append(time.perf_counter() - start)
        print(f"{name:<12}{taken[-1]:8.2f} s", flush=True)
    print(f"{taken[1] / taken[0]:.2f} times as fast as one group at a time")


def _prompt(tokens: int) -> Segment:
    """Which ids it has changes no time."""
    places = torch.arange(tokens)
    return Segment((1000 + places).numpy(), positions=places[:, None].numpy())
