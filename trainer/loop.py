"""The training loop."""

from rlvlm.algorithm.updates import learning_rates, with_advantages
from rlvlm.batch import collate
from rlvlm.settings import Settings
from rlvlm.trainer.run.run import Run
from rlvlm.trainer.sources.source import GroupSource
from rlvlm.workers.roles import Roles


def train(run: Run, source: GroupSource, roles: Roles, settings: Settings) -> None:
    for step in run.steps():  # Between steps, it validates and saves.
        groups = source.take(step)  # Sampled and scored, or demonstrated.
        batch = with_advantages(collate(groups), settings.algorithm, settings.longest_trained)
        batch = roles.with_log_probs(batch, groups)  # The reference's and the teacher's.
        rates = learning_rates(settings.actor, step.number, step.total)
        with run.atomic(step):  # Completes the step. No checkpoint holds half of it.
            metrics = run.update(groups, batch, rates)  # The actor's optimizer steps.
            roles.pass_on_weights()  # To the rollout.
            run.log(groups, batch, metrics | rates)
        del groups, batch  # Frees their media before the next step's is loaded.
