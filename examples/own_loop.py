"""GRPO as a loop of your own. Command-line arguments are extra overrides.

Kill it and start it again, and it resumes from its last checkpoint.
"""

import sys
from statistics import fmean, stdev

import rlvlm


def grpo_advantages(rewards: list[float]) -> list[float]:
    """The built-in advantage, written out so that you can change it."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def train(session: rlvlm.Session) -> None:
    for rows in session.batches():  # Or any list of dicts.
        groups = session.sample(rows)
        for group in groups:
            scored = [episode for episode in group.episodes if episode.reward is not None]
            advantages = grpo_advantages([episode.reward for episode in scored])
            for episode, advantage in zip(scored, advantages, strict=True):
                episode.advantage = advantage
        session.forward_backward(groups)
        session.log(session.optim_step())


if __name__ == "__main__":
    with rlvlm.Session(["recipe=quickstart", "trainer.save_every=5", *sys.argv[1:]]) as session:
        session.run(train)  # After the loss of a worker, it calls `train` again.
