"""GRPO and its relatives. Distillation is the same loop, with a teacher in the advantage."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from statistics import fmean

from rlvlm.episode import Group
from rlvlm.trainer.session.sampling import PendingGroups
from rlvlm.trainer.session.session import Session


def train(session: Session) -> None:
    sampler = Sampler(session)
    while not session.finished:
        sampler.fill_queue(session.step + 1)
        groups = sampler.take()
        metrics: dict[str, float] = {}
        if session.settings.algorithm.dynamic_sampling_rounds:
            groups, metrics = replace_constant_groups(groups, sampler)
            # Dynamic sampling may have taken batches that were queued for later steps.
            sampler.fill_queue(session.step + 2)
        session.log(session.update(groups) | metrics)
        del groups  # Frees their media before the next step's is loaded.


class Sampler:
    """A queue of batches that are being sampled. They leave it in order, so none is dropped."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._queue: deque[PendingGroups] = deque()

    def fill_queue(self, first_step: int) -> None:
        """Queues batches up to `trainer.max_staleness` steps ahead, the first for `first_step`."""
        session = self.session
        last_step = session.step + 1 + session.settings.trainer.max_staleness
        last_step = min(last_step, session.total_steps or last_step)
        for step in range(first_step + len(self._queue), last_step + 1):
            if rows := session.draw():
                self._queue.append(session.start_sampling(rows, step=step))

    def take(self, replacing: Sequence[Group] = ()) -> list[Group]:
        """The oldest batch, or else a new one. It is empty if the rows have run out."""
        if self._queue:
            return self._queue.popleft().result()
        rows = self.session.draw(replacing)
        return self.session.sample(rows) if rows else []


def replace_constant_groups(
    groups: list[Group], sampler: Sampler
) -> tuple[list[Group], dict[str, float]]:
    """Dynamic sampling (DAPO): replaces the groups whose rewards are all equal. Also gives metrics.

    In a mixture, a group is replaced only by one of its own entry, so the weights hold.
    """
    quota_by_entry = Counter(group.entry for group in groups)
    rewards: defaultdict[int | None, list[float]] = defaultdict(list)
    _add_rewards(groups, rewards)
    rounds, by_turn = 0, bool(sampler.session.settings.algorithm.turn_coef)

    def is_constant(group: Group) -> bool:
        return not (group.is_informative or (by_turn and group.has_informative_turns))

    while rounds < sampler.session.settings.algorithm.dynamic_sampling_rounds:
        constant = [group for group in groups if is_constant(group)]
        if not (constant and (spares := sampler.take(replacing=constant))):
            break
        rounds += 1
        sampler.session.count_as_spare(spares)
        _add_rewards(spares, rewards)
        groups = _fill(quota_by_entry, sorted(groups + spares, key=is_constant))
        del spares  # Frees the media of those that weren't kept, before the next round.
    # The kept groups were chosen for their mixed rewards, so report the mean of all sampled ones.
    # An entry counts by its share, not by how often it was sampled again.
    means = [fmean(rewards[entry]) for entry in quota_by_entry.elements() if rewards[entry]]
    mean = fmean(means) if means else math.nan
    return groups, {"sampling/extra_rounds": rounds, "sampling/reward_mean": mean}


def _fill(quota_by_entry: Counter[int | None], groups: list[Group]) -> list[Group]:
    """Gives each entry's quota to its first groups."""
    free, kept = quota_by_entry.copy(), []
    for group in groups:
        if free[group.entry]:
            free[group.entry] -= 1
            kept.append(group)
    return kept


def _add_rewards(groups: list[Group], by_entry: defaultdict[int | None, list[float]]) -> None:
    for group in groups:
        by_entry[group.entry] += [e.reward for e in group.episodes if e.reward is not None]
