"""Where the loop's groups come from. To add a source, subclass GroupSource and choose it here."""

from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.sources.demonstrations import Demonstrations
from rlvlm.trainer.sources.mixture import Mixture
from rlvlm.trainer.sources.pipeline import Pipeline
from rlvlm.trainer.sources.sampling import DynamicSampling, OnPolicy, RunningAhead
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.trainer.storage.checkpoint_format import Progress
from rlvlm.workers.roles import Roles


def open_source(settings: Settings, inputs: Inputs, roles: Roles, start: Progress) -> GroupSource:
    prompts = Mixture(settings, inputs, roles, start)
    if settings.algorithm.supervised:
        return Demonstrations(prompts, roles.timer)
    sampling, sampler = settings.rollout.train_sampling, roles.player or roles.rollout
    pipeline = Pipeline(sampling, sampler, inputs.scorer, [*roles.streams.values()])
    rounds, ahead = settings.algorithm.dynamic_sampling_rounds, settings.trainer.max_staleness
    source = DynamicSampling(prompts, pipeline, rounds) if rounds else OnPolicy(prompts, pipeline)
    outermost = RunningAhead(source, ahead) if ahead else source
    outermost.tally = pipeline.tally
    return outermost
