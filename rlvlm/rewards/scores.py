"""Combines what several functions made of each completion into one reward."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.loading import ENV_PART, JUDGE, Reward
from rlvlm.rewards.results import Failure, Result

_MAX_PROBLEMS = 10

#: What one function made of each completion of one group.
Outcomes = Sequence[Result | Failure]
#: What came of one call. Completions fail one by one only where each had a call of its own.
Reply = Outcomes | Failure
#: A reply, and the seconds that it took.
TimedReply = tuple[Reply, float]


def failure_of(reply: Reply) -> Failure | None:
    """The first, if the function answered for no completion."""
    outcomes = [reply] if isinstance(reply, Failure) else reply
    failures = [o for o in outcomes if isinstance(o, Failure) and not o.answered]
    return failures[0] if failures and len(failures) == len(outcomes) else None


@dataclass
class Blame:
    """The failures of reward functions that count against one completion."""

    #: Each function's cause, by its name.
    causes: dict[str, str] = field(default_factory=dict)
    #: The weighted sum of the parts that it did get.
    earned: float = 0.0


@dataclass
class Scores:
    #: Per group and completion, the weighted sum. A function that gives None is left out of it.
    #: It is None if all do, or if one fails: a partial sum would rank the completion wrongly.
    total: list[list[float | None]]
    #: Unweighted, under each function's name, and under "name/key" for a dict's other numbers.
    parts: dict[str, list[list[float | None]]]
    problems: list[str]
    #: By group and completion, the results of the functions that logged something.
    logged: dict[tuple[int, int], list[Result]] = field(default_factory=dict)
    #: By group and completion. A judge's outage is not among them, since no completion causes it.
    blamed: dict[tuple[int, int], Blame] = field(default_factory=dict)


def is_to_blame(reward: Reward, failure: Failure) -> bool:
    """Whether the completion is. A judge's outage is no completion's fault."""
    return reward.source != JUDGE or failure.blames_completion


def require_a_score(reward: Reward, groups: list[RewardRequest], found: list[Outcomes]) -> None:
    every = [(g.row, o) for g, outcomes in zip(groups, found, strict=True) for o in outcomes]
    failures = [(row, o) for row, o in every if isinstance(o, Failure) and not o.answered]
    if failures and len(failures) == len(every):
        row, failure = min(failures, key=lambda pair: pair[0])
        raise UserError(
            f"reward.functions: {reward.name}, called in the {reward.convention} convention, "
            f"failed on all {len(failures)} completions. Row {row}: {failure.cause}"
        )


def combine(
    rewards: list[Reward], groups: list[RewardRequest], outcomes: list[list[Outcomes]]
) -> Scores:
    """`outcomes` is indexed by function, group and completion."""

    def empty() -> list[list[float | None]]:
        return [[None] * len(group.completions) for group in groups]

    total, parts = empty(), {reward.name: empty() for reward in rewards}
    if any(value is not None for group in groups for value in group.env_rewards):
        total, parts[ENV_PART] = ([[*group.env_rewards] for group in groups] for _ in range(2))
    unknown, logged = set(), defaultdict(list)
    blamed: dict[tuple[int, int], Blame] = {}
    for reward, per_group in zip(rewards, outcomes, strict=True):
        for g, per_completion in enumerate(per_group):
            for c, outcome in enumerate(per_completion):
                if isinstance(outcome, Failure):
                    if reward.weight:
                        unknown.add((g, c))
                    if reward.weight and is_to_blame(reward, outcome):
                        blamed.setdefault((g, c), Blame()).causes[reward.name] = outcome.cause
                    if outcome.extra:
                        logged[g, c].append(Result(None, extra=outcome.extra))
                    continue
                parts[reward.name][g][c] = score = outcome.score
                if outcome.metrics or outcome.extra:
                    logged[g, c].append(outcome)
                for key, value in outcome.parts.items():
                    if (part := f"{reward.name}/{key}") not in parts:
                        parts[part] = empty()
                    parts[part][g][c] = value
                if score is not None and reward.weight:
                    total[g][c] = (total[g][c] or 0.0) + reward.weight * score
    for (g, c), blame in blamed.items():
        blame.earned = total[g][c] or 0.0
    for g, c in unknown:
        total[g][c] = None
    return Scores(total, parts, problems_in(rewards, groups, outcomes), logged, blamed)


def problems_in(
    rewards: list[Reward], groups: list[RewardRequest], outcomes: list[list[Outcomes]]
) -> list[str]:
    """A line for each function and place, since an error's text often differs with each call."""
    failures: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    for reward, per_group in zip(rewards, outcomes, strict=True):
        for group, per_completion in zip(groups, per_group, strict=True):
            for outcome in per_completion:
                if isinstance(outcome, Failure):
                    failures[reward.name, outcome.place].append((group.row, outcome.cause))
    problems = []
    for (name, _), ((row, cause), *others) in failures.items():
        count = f" ({len(others) + 1} completions in all)" if others else ""
        problems.append(f"{name} failed on row {row}{count}: {cause}")
    return problems[:_MAX_PROBLEMS]
