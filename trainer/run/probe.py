"""Measures the mismatch on a few fresh tokens, where a step's own samples are too old to tell."""

from collections.abc import Sequence
from dataclasses import replace

from tensordict import TensorDict

from rlvlm.batch import collate
from rlvlm.episode import Group
from rlvlm.seeds import derive_seed
from rlvlm.settings import Settings
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.runtime.event_loop import together
from rlvlm.workers.training.client import TrainingClient

FEWEST_PROMPTS, SAMPLES, TOKENS = 2, 4, 16


async def mismatch_of(actor: TrainingClient, batch: TensorDict) -> float:
    gaps = await actor.log_probs(batch) - batch["rollout_log_probs"].values()
    return float(gaps[batch["sampled"].values()].abs().mean())


async def probe_mismatch(settings: Settings, roles: Roles, groups: Sequence[Group]) -> float:
    """Each replica samples one of the groups' prompts, with what should be the actor's weights."""
    tokens = min(TOKENS, settings.rollout.max_tokens)
    sampling = replace(settings.rollout.train_sampling, n=SAMPLES, max_tokens=tokens)

    async def fresh(number: int) -> Group:
        played = groups[number % len(groups)]
        # If `reset` or an agent made the prompt, the row alone would lack its images.
        prompt = next((e.prompt for e in played.episodes if e.prompt), played.prompt)
        group = replace(played, prompt=replace(prompt, features=None))
        seed = derive_seed(settings.trainer.seed, "probe", roles.actor.version, number)
        request = Request(
            group.prompt, sampling, seed, group.row, for_training=True, urgent=True, replica=number
        )
        group.episodes = await roles.rollout.sample(request)
        return group

    count = max(FEWEST_PROMPTS, len(roles.rollout.workers))
    return await mismatch_of(roles.actor, collate(await together(map(fresh, range(count)))))
