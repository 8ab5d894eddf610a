"""Where the loop's groups come from. To add a source, subclass GroupSource and choose it here."""

from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run.checkpoint_format import Progress
from rlvlm.trainer.sources.prompts import PromptStream, row_order
from rlvlm.trainer.sources.sampling import DynamicSampling, OnPolicy, RunningAhead
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.workers.roles import Roles


def open_source(settings: Settings, inputs: Inputs, roles: Roles, start: Progress) -> GroupSource:
    trainer, data = settings.trainer, inputs.data["data.train"]
    size, epochs = trainer.prompts_per_step, None if trainer.steps else trainer.epochs or 1
    order = row_order(len(data.rows), epochs, trainer.seed if settings.data.shuffle else None)
    prompts = PromptStream(data, order, roles, size, trainer.seed, start.position)
    parts = prompts, settings.rollout.train_sampling, roles.player or roles.rollout, inputs.scorer
    rounds = settings.algorithm.dynamic_sampling_rounds
    source = DynamicSampling(*parts, rounds) if rounds else OnPolicy(*parts)
    return RunningAhead(source) if trainer.max_staleness else source
