"""A curriculum: the entries of data.train are levels, and a run moves up when it has learnt one.

    rlvlm train recipe=cpu 'data.train=[easy.jsonl,medium.jsonl,hard.jsonl]' trainer.steps=100 \\
        'data.weights=[1,0,0]' 'trainer.callbacks=[examples/curriculum.py:move_up]'

Checkpoints keep the state and the weights, so a run that is killed goes on at the same level.
"""

from statistics import fmean

import rlvlm

#: A level is learnt when the mean reward of so many steps on it reaches this.
STEPS, TARGET = 2, 0.7
#: The weight that each easier level keeps, so that it isn't forgotten.
REVIEW = 0.25


def move_up(session: rlvlm.Session, metrics: dict[str, float]) -> None:
    if "reward/mean" not in metrics:  # A validation with no step before it.
        return
    level, rewards = session.state or (0, [])
    session.log({"level": level})
    levels = len(session.settings.data.weights)
    # A run that samples ahead has already drawn its next few steps from the level before.
    wait = STEPS + session.settings.trainer.max_staleness
    rewards = [*rewards, metrics["reward/mean"]][-wait:]
    if len(rewards) == wait and fmean(rewards[-STEPS:]) >= TARGET and level + 1 < levels:
        level, rewards = level + 1, []
        session.set_weights([REVIEW] * level + [1] + [0] * (levels - level - 1))
    session.state = level, rewards
