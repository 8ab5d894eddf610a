"""Gives sampled groups their rewards."""

from array import array
from collections import defaultdict
from collections.abc import Iterable

from rlvlm.chat.conversation import plain
from rlvlm.console import warn
from rlvlm.episode import Episode, Group
from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.failures import Failed, settle
from rlvlm.rewards.loading import ENV_PART
from rlvlm.rewards.scores import Scores
from rlvlm.workers.rewards.scorer import Job, Scorer

SHOWN_FAILURES = 5


class Scoring:
    """Groups that are scored one by one as they end, and share their columns and reward parts."""

    def __init__(self, groups: list[Group], scorer: Scorer, step: int = 0) -> None:
        """Rewards are told `step`, if that is later than the scorer's own."""
        self.groups, self.scorer, self.step = groups, scorer, step
        self._columns = dict.fromkeys(key for group in groups for key in group.columns)
        self._jobs: dict[int, Job] = {}
        self._left = len(groups)

    def submit(self, index: int) -> None:
        self._left -= 1
        if _finished(group := self.groups[index]):
            request = with_extras(_for_rewards(group), group, self.scorer)
            self._jobs[index] = self.scorer.submit(request, self._columns, self.step)
        group.source = None
        self.scorer.check()  # No use in sampling the rest for a function that stopped answering.

    def done(self) -> bool:
        futures = (future for _, own in self._jobs.values() for future in own)
        return not self._left and all(future.done() for future in futures)

    def collect(self, forgiving: bool = False) -> list[Group]:
        """Waits for the scores, and gives the groups with their rewards."""
        order = sorted(self._jobs)
        scores = self.scorer.collect([self._jobs[index] for index in order], forgiving)
        for problem in (*_failures(self.groups), *scores.problems):
            warn(problem)
        places = {index: place for place, index in enumerate(order)}
        names = [*scores.parts]
        if ENV_PART not in names and any(_env_reward(e) is not None for e in self._episodes()):
            names.append(ENV_PART)
        for index, group in enumerate(self.groups):
            for episode in group.episodes:
                episode.reward_parts = dict.fromkeys(names)
            failures = _give_scores(group, scores, places[index]) if index in places else []
            failures += _failed_in_play(group, names)
            weights = {reward.name: reward.weight for reward in self.scorer.rewards}
            settle(group.episodes, failures, self.scorer.on_failure, weights)
        return self.groups

    def _episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]


def _give_scores(group: Group, scores: Scores, place: int) -> list[Failed]:
    """Gives the episodes for which a reward function failed."""
    failures = []
    for number, episode in enumerate(_finished(group)):
        episode.reward = scores.total[place][number]
        episode.reward_parts |= {name: part[place][number] for name, part in scores.parts.items()}
        for result in scores.logged.get((place, number), ()):
            episode.extra |= result.extra
            for name, values in result.metrics.items():
                episode.metrics.setdefault(name, []).extend(values)
        if blame := scores.blamed.get((place, number)):
            episode.failed = "; ".join(f"{name}: {cause}" for name, cause in blame.causes.items())
            unknown = [name for name in scores.parts if name.partition("/")[0] in blame.causes]
            failures.append(Failed(episode, blame.earned, dict.fromkeys(unknown, 0.0)))
    return failures


def _failed_in_play(group: Group, names: list[str]) -> list[Failed]:
    """Those that failed before the first turn are left unscored: the policy had done nothing."""
    if finished := _finished(group):  # They show which parts apply to this row.
        names = [n for n in names if any(e.reward_parts[n] is not None for e in finished)]
    failures = []
    for episode in group.episodes:
        if episode.failure and episode.turns:
            episode.failed, earned = episode.failure, _env_reward(episode)
            parts = dict.fromkeys(names, 0.0)
            if earned is not None:
                parts[ENV_PART] = earned
            failures.append(Failed(episode, earned or 0.0, parts))
    return failures


def _env_reward(episode: Episode) -> float | None:
    return episode.record.reward if episode.record else None


def with_extras(request: RewardRequest, group: Group, scorer: Scorer) -> RewardRequest:
    """Adds what travels only if a function names it."""
    request.pictures = scorer.pictures_of(group.source)
    request.turns = [*map(plain, group.messages)] if "messages" in scorer.wanted else ()
    return request


def require_an_episode(groups: list[Group]) -> None:
    if groups and not any(map(_finished, groups)):
        count, first = sum(len(group.episodes) for group in groups), groups[0]
        raise UserError(
            f"All {count} episodes failed in their tools or environment. "
            f"Row {first.row}: {first.episodes[0].failure}"
        )


def _finished(group: Group) -> list[Episode]:
    return [episode for episode in group.episodes if not episode.failure]


def _failures(groups: Iterable[Group]) -> list[str]:
    """A line for each place, since an exception's text often differs with each episode."""
    found = defaultdict(list)
    for group in groups:
        for episode in group.episodes:
            if not (record := episode.record):
                continue
            for cause, effect in (
                (record.failure, "gets reward.on_failure" if episode.turns else "is unscored"),
                (record.close_failure, "is kept"),
            ):
                if cause:
                    found[*cause.split(": ")[:2], effect].append((group.row, cause, effect))
    lines = []
    for (row, cause, effect), *others in found.values():
        count = f" ({len(others) + 1} in all)" if others else ""
        lines.append(f"An episode of row {row}{count} failed, and {effect}: {cause}")
    return lines[:SHOWN_FAILURES]


def _for_rewards(group: Group) -> RewardRequest:
    episodes = _finished(group)
    # An array pickles as bytes, so the driver never makes a Python int of each id.
    ids = [array("i", episode.ids.astype("i", copy=False).tobytes()) for episode in episodes]
    texts, records = [e.text for e in episodes], [e.record for e in episodes if e.record]
    return RewardRequest(
        group.row,
        group.data_prompt,
        texts,
        [*ids],
        group.columns,
        group.image_paths,
        messages=[record.messages for record in records],
        env_rewards=[record.reward for record in records],
        environments=[record.environment for record in records],
        openings=["".join(part.get("text", "") for part in record.opening) for record in records],
        last_turns=[record.last_turn for record in records],
        last_turn_prefixes=[record.last_turn_prefix for record in records],
    )
