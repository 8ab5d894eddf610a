"""Where the loop's groups come from. To add a source, subclass GroupSource and choose it here."""

from rlvlm.data.order import row_order
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.sources.sampling import DynamicSampling, OnPolicy, RunningAhead
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.workers.roles import Roles


def open_source(settings: Settings, inputs: Inputs, roles: Roles, position: int) -> GroupSource:
    trainer, data = settings.trainer, inputs.data["data.train"]
    epochs = None if trainer.steps else trainer.epochs or 1
    order = row_order(len(data.rows), epochs, trainer.seed if settings.data.shuffle else None)
    prompts = PromptStream(
        data, order, roles.data, trainer.prompts_per_step, trainer.seed, position
    )
    sampler = OnPolicy(prompts, settings.rollout.train_sampling, roles.rollout, inputs.scorer)
    rounds = settings.algorithm.dynamic_sampling_rounds
    source = DynamicSampling(sampler, rounds) if rounds else sampler
    return RunningAhead(source, sampler) if trainer.max_staleness else source
