"""The scorer, for tests that give it completions of their own."""

from rlvlm.rewards.conventions import RewardRequest
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.user_code import scorer

__all__ = ["RewardRequest", "Scorer"]


class Scorer(scorer.Scorer):
    def score(self, requests, is_validation=False):
        return wait(self.score_batch(requests, is_validation))

    def decide(self, requests):
        wait(self.decide_conventions(lambda: requests))
