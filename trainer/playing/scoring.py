"""Gives played groups their rewards."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rlvlm.console import warn
from rlvlm.episode import Episode, Group
from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.extras import StepInfo
from rlvlm.rewards.failures import Failed, apply_on_failure
from rlvlm.rewards.loading import ENV_PART
from rlvlm.rewards.scores import Scores, problems_in
from rlvlm.workers.user_code.scorer import Graded, Scorer

SHOWN_FAILURES = 5


async def score_group(
    group: Group, scorer: Scorer, columns: Iterable[str], step_info: StepInfo
) -> Graded | None:
    """Sets each episode's reward. The result is for `review_batch`.

    As in a table, those of `columns` that the row lacks are None for the reward functions.
    """
    graded, failures = None, []
    parts = [reward.name for reward in scorer.rewards]
    if any(_env_reward(episode) is not None for episode in group.episodes):
        parts.append(ENV_PART)
    for episode in group.episodes:
        episode.reward_parts = dict.fromkeys(parts)
    if _without_env_failure(group):
        request = _request(group, scorer)
        request.columns, request.step_info = dict.fromkeys(columns) | group.columns, step_info
        graded = await scorer.call_rewards(request)
        failures = _set_rewards(group, scorer.combine([graded]))
    failures += _failed_in_play(group) + _stopped_short(group)
    weights = {reward.name: reward.weight for reward in scorer.rewards}
    apply_on_failure(group.episodes, failures, scorer.on_failure, weights)
    return graded


async def review_batch(
    groups: Sequence[Group], results: Sequence[Graded | None], scorer: Scorer, is_validation: bool
) -> None:
    """The checks that need a whole batch: finds broken functions, and sums up the failures."""
    batch = [graded for graded in results if graded]
    await scorer.check_for_broken_rewards(batch, is_validation)
    requests = [graded.request for graded in batch]
    problems = problems_in(scorer.rewards, requests, scorer.by_function(batch))
    for problem in (*_play_problems(groups), *problems):
        warn(problem)
    _give_all_the_same_parts(groups)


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


def _play_problems(groups: Iterable[Group]) -> list[str]:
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
