"""Gives played groups their rewards."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

from rlvlm.console import warn
from rlvlm.episode import Episode, Group
from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.extras import StepInfo
from rlvlm.rewards.failures import Failed, apply_on_failure
from rlvlm.rewards.loading import ENV_PART
from rlvlm.rewards.results import Failure
from rlvlm.rewards.scores import Scores, is_to_blame, problems_in
from rlvlm.trainer.storage.failures import Incident, by_kind
from rlvlm.workers.user_code.scorer import Graded, Scorer

SHOWN_FAILURES = 5
_PENALISED, _UNSCORED = "gets reward.on_failure", "is unscored"


async def call_group_rewards(
    group: Group, scorer: Scorer, columns: Iterable[str], step_info: StepInfo
) -> Graded | None:
    """The result is for `finish_scoring`. It is None if every episode failed in play.

    As in a table, those of `columns` that the row lacks are None for the reward functions.
    """
    if not _without_env_failure(group):
        return None
    request = _request(group, scorer)
    request.columns, request.step_info = dict.fromkeys(columns) | group.columns, step_info
    return await scorer.call_rewards(request)


async def finish_scoring(
    groups: Sequence[Group],
    results: Sequence[Graded | None],
    scorer: Scorer,
    record: Callable[[list[Incident]], None],
    is_validation: bool,
) -> None:
    """Calls the functions that want the whole batch, and sets each episode's reward.

    Then it sums up the failures, and finds functions that are broken.
    """
    batch = [graded for graded in results if graded]
    await scorer.call_step_rewards(batch)
    for group, graded in zip(groups, results, strict=True):
        _score(group, graded, scorer)
    in_play = [*_play_failures(groups)]
    record([*in_play, *_tool_errors(groups), *_reward_failures(batch, scorer)])
    await scorer.check_for_broken_rewards(batch, is_validation)
    for first, *others in by_kind(in_play)[:SHOWN_FAILURES]:
        count = f" ({len(others) + 1} such in this batch)" if others else ""
        warn(f"An episode of row {first.row} failed, and {first.effect}{count}: {first.cause}")
    requests = [graded.request for graded in batch]
    for problem in problems_in(scorer.rewards, requests, scorer.by_function(batch)):
        warn(problem)
    _give_all_the_same_parts(groups)


def _score(group: Group, graded: Graded | None, scorer: Scorer) -> None:
    parts = [reward.name for reward in scorer.rewards]
    if any(_env_reward(episode) is not None for episode in group.episodes):
        parts.append(ENV_PART)
    for episode in group.episodes:
        episode.reward_parts = dict.fromkeys(parts)
    failures = _set_rewards(group, scorer.combine([graded])) if graded else []
    failures += _failed_in_play(group) + _stopped_short(group)
    weights = {reward.name: reward.weight for reward in scorer.rewards}
    apply_on_failure(group.episodes, failures, scorer.on_failure, weights)


def _set_rewards(group: Group, scores: Scores) -> list[Failed]:
    """Sets the group's rewards. Returns the episodes for which a reward function failed."""
    failures = []
    for number, episode in enumerate(_without_env_failure(group)):
        episode.reward = scores.total[0][number]
        episode.reward_parts |= {name: part[0][number] for name, part in scores.parts.items()}
        for result in scores.logged.get((0, number), ()):
            episode.extra |= result.extra
            for name, values in result.metrics.items():
                episode.metrics.setdefault(name, []).extend(values)
        if blame := scores.blamed.get((0, number)):
            episode.penalty_cause = "; ".join(
                f"{name}: {cause}" for name, cause in blame.causes.items()
            )
            unknown = [name for name in scores.parts if name.partition("/")[0] in blame.causes]
            failures.append(Failed(episode, blame.earned, dict.fromkeys(unknown, 0.0)))
    return failures


def _failed_in_play(group: Group) -> list[Failed]:
    """Those that failed before the first turn are left unscored: the policy had done nothing."""
    names = [*group.episodes[0].reward_parts]
    if played_through := _without_env_failure(group):  # They show which parts apply to this row.
        pairs = (pair for episode in played_through for pair in episode.reward_parts.items())
        names = [*dict.fromkeys(name for name, value in pairs if value is not None)]
    failures = []
    for episode in group.episodes:
        if episode.env_failure and episode.turns:
            episode.penalty_cause, earned = episode.env_failure, _env_reward(episode)
            parts = dict.fromkeys(names, 0.0)
            if earned is not None:
                parts[ENV_PART] = earned
            failures.append(Failed(episode, earned or 0.0, parts))
    return failures


def _stopped_short(group: Group) -> list[Failed]:
    """Agents that a limit ended before they gave the reward that they are scored by.

    Left at that, a policy could avoid a low reward by going on until the limit.
    """
    gives_reward = any(_env_reward(episode) is not None for episode in group.episodes)
    failures = []
    for episode in group.episodes:
        agent = episode.record and episode.record.agent
        if agent and agent.stopped_by and (gives_reward or episode.reward is None):
            episode.penalty_cause = episode.penalty_cause or f"agent: {agent.stopped_by}"
            earned, episode.reward = episode.reward or 0.0, None
            failures.append(Failed(episode, earned, {ENV_PART: 0.0}))
    return failures


def _give_all_the_same_parts(groups: Sequence[Group]) -> None:
    """A part that only other groups got is None, or 0 in a group of nothing but failures."""
    episodes = (episode for group in groups for episode in group.episodes)
    names = dict.fromkeys(name for episode in episodes for name in episode.reward_parts)
    for group in groups:
        has_only_failures = all(
            episode.penalty_cause or episode.env_failure for episode in group.episodes
        )
        for episode in group.episodes:
            is_penalised = has_only_failures and episode.reward is not None
            missing = dict.fromkeys(names, 0.0 if is_penalised else None)
            episode.reward_parts = missing | episode.reward_parts


def _env_reward(episode: Episode) -> float | None:
    return episode.record.reward if episode.record else None


def require_an_episode(groups: list[Group]) -> None:
    if groups and not any(map(_without_env_failure, groups)):
        count, first = sum(len(group.episodes) for group in groups), groups[0]
        raise UserError(
            f"All {count} episodes failed in their tools, environment or agent. "
            f"Row {first.row}: {first.episodes[0].env_failure}"
        )


def _without_env_failure(group: Group) -> list[Episode]:
    return [episode for episode in group.episodes if not episode.env_failure]


def _play_failures(groups: Iterable[Group]) -> Iterator[Incident]:
    for group in groups:
        for episode in group.episodes:
            if not (record := episode.record):
                continue
            for cause, effect in (
                (record.failure, _PENALISED if episode.turns else _UNSCORED),
                (record.close_failure, "is kept"),
            ):
                if cause:
                    yield Incident(cause, effect, group.row, record.tracebacks.get(cause, ""))


def _tool_errors(groups: Iterable[Group]) -> Iterator[Incident]:
    for group in groups:
        for record in (episode.record for episode in group.episodes if episode.record):
            for cause in record.tool_errors:
                yield Incident(cause, "goes on", group.row, record.tracebacks[cause])


def _reward_failures(batch: Iterable[Graded], scorer: Scorer) -> Iterator[Incident]:
    for request, by_function in batch:
        for reward, outcomes in zip(scorer.rewards, by_function, strict=True):
            for failure in (outcome for outcome in outcomes if isinstance(outcome, Failure)):
                effect = _PENALISED if is_to_blame(reward, failure) else _UNSCORED
                cause = f"{reward.name}: {failure.cause}"
                effect = effect if reward.weight else "is kept"
                yield Incident(cause, effect, request.row, failure.traceback)


def _request(group: Group, scorer: Scorer) -> RewardRequest:
    episodes = _without_env_failure(group)
    records = [episode.record for episode in episodes if episode.record]
    if any(record.agent for record in records):  # Its earlier calls may be about anything.
        episodes = [Episode(episode.segments[-1:]) for episode in episodes]
    # An array pickles as bytes, so the driver never makes a Python int of each id.
    ids = [array("i", episode.id_array.tobytes()) for episode in episodes]
    texts = [episode.text for episode in episodes]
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
        **scorer.extras_of(group),
    )
