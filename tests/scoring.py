"""The scorer, for tests that give it completions of their own."""

from rlvlm.rewards.conventions import RewardRequest
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.user_code import scorer

__all__ = ["RewardRequest", "Scorer"]


class Scorer(scorer.Scorer):
    def score(self, requests, forgiving=False):
        return wait(super().score(requests, forgiving))

    def decide(self, requests):
        wait(self.decide_conventions(lambda: requests))
