"""The source of supervised training."""

from rlvlm.episode import Group
from rlvlm.trainer.sources.mixture import Mixture
from rlvlm.trainer.sources.source import GroupSource, Step
from rlvlm.workers.runtime.timer import Timer


class Demonstrations(GroupSource):
    """Each row comes from the data workers with its one episode. Nothing is sampled or scored."""

    def __init__(self, prompts: Mixture, timer: Timer) -> None:
        self.prompts, self.timer, self.position = prompts, timer, prompts.position

    def take(self, step: Step) -> list[Group]:
        with self.timer.phase("data"):
            groups = self.prompts.take()
        self.position, self.state = (
            self.prompts.position,
            self.prompts.state_at(self.prompts.mark()),
        )
        return groups

    def exhausted(self) -> bool:
        return self.prompts.exhausted()
