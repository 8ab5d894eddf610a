"""Scores groups of completions with several weighted functions, in parallel processes."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import LifoQueue
from typing import Self

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import ONE_AT_A_TIME, Group, Result
from rlvlm.rewards.loading import Reward, load_rewards
from rlvlm.rewards.settings import RewardSettings
from rlvlm.workers.rewards.process import Failure, RewardProcess

__all__ = ["Group", "Scorer", "Scores"]

#: What one function made of each completion of one group.
Outcomes = list[Result | Failure]

# A function that has never worked and hangs on this many whole groups isn't waited for further.
_HUNG_GROUPS = 4
_MAX_PROBLEMS = 10


@dataclass
class Scores:
    #: Per group and completion, the weighted sum. A function that gives None is left out of it.
    #: It is None if all do, or if one fails: a partial sum would rank the completion wrongly.
    total: list[list[float | None]]
    #: Unweighted, under each function's name, and under "name/key" for a dict's other numbers.
    parts: dict[str, list[list[float | None]]]
    problems: list[str]
    #: Completions for which a function raised, crashed or timed out.
    failed: int


class Scorer:
    def __init__(
        self, settings: RewardSettings, functions: Sequence[Callable | str] | None = None
    ) -> None:
        settings.validate()
        self._rewards = load_rewards(
            settings, settings.functions if functions is None else functions
        )
        self._timeout_s = settings.timeout_s
        self._has_worked: set[str] = set()
        count = settings.processes or max(1, min(8, (os.cpu_count() or 1) // 2))
        # A thread only waits for the process that it has borrowed.
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="reward")
        self._processes = [RewardProcess(self._rewards) for _ in range(count)]
        self._idle: LifoQueue[RewardProcess] = LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        try:
            self._processes[-1].start()  # Shows now whether the functions load over there.
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()
        self._processes = []

    def describe(self) -> list[str]:
        return [
            f"{reward.name}: weight {reward.weight:g}, {reward.convention} convention "
            f"({reward.reason})"
            for reward in self._rewards
        ]

    def score(self, groups: list[Group], forgiving: bool = False) -> Scores:
        """Raises if a function fails throughout, unless `forgiving` and it has worked before."""
        # As in a table, a column that only some rows have is None in the others.
        blank = {key: None for group in groups for key in group.columns}
        groups = [replace(group, columns=blank | group.columns) for group in groups]
        try:
            outcomes = [self._run(index, groups, forgiving) for index in range(len(self._rewards))]
        except KeyboardInterrupt:
            self.close()  # Or Python would wait at exit for the threads, and they for a hang.
            raise
        finally:
            # Through sys.stdout, which a progress bar redirects to the lines above itself.
            for process in self._processes:
                sys.stdout.write(process.take_printed())
        return _combine(self._rewards, groups, outcomes)

    def _run(self, index: int, groups: list[Group], forgiving: bool) -> list[Outcomes]:
        name = self._rewards[index].name
        futures = [self._threads.submit(self._run_group, index, group) for group in groups]
        outcomes: list[Outcomes] = []
        failures: list[tuple[int, Failure]] = []
        worked = False
        try:
            for group, future in zip(groups, futures, strict=True):
                outcomes.append(future.result())
                failures += [(group.row, o) for o in outcomes[-1] if isinstance(o, Failure)]
                worked = worked or not all(isinstance(o, Failure) for o in outcomes[-1])
                if worked:
                    self._has_worked.add(name)
                elif (
                    len(outcomes) == _HUNG_GROUPS
                    and name not in self._has_worked
                    and all(failure.timed_out for _, failure in failures)
                    and failures
                ):
                    break
        finally:
            for future in futures:
                future.cancel()
        if failures and not worked and not (forgiving and name in self._has_worked):
            row, failure = failures[0]
            raise UserError(
                f"reward.functions: {name}, called in the {self._rewards[index].convention} "
                f"convention, failed on all {len(failures)} completions. Row {row}: {failure.cause}"
            )
        return outcomes

    def _run_group(self, index: int, group: Group) -> Outcomes:
        """When a call for the whole group fails, finds the completions that are to blame."""
        reward = self._rewards[index]
        everyone = list(range(len(group.completions)))
        independent = reward.convention in ONE_AT_A_TIME
        process = self._idle.get()

        def call(indices: list[int], timeout_s: float = self._timeout_s) -> Outcomes:
            reply = process.call(index, group.select(indices), timeout_s)
            return [reply] * len(indices) if isinstance(reply, Failure) else list(reply)

        try:
            if len(everyone) > 1 and (
                not independent or inspect.iscoroutinefunction(reward.function)
            ):
                outcomes = call(everyone)
                if not isinstance(outcomes[0], Failure):
                    return outcomes
            outcomes = [call([i])[0] for i in everyone]
            innocent = [i for i in everyone if not isinstance(outcomes[i], Failure)]
            if len(innocent) > 1 and not independent:
                # Together again, because a function may compare the completions of a group.
                again = call(innocent, self._timeout_s * len(innocent))
                for i, outcome in zip(innocent, again, strict=True):
                    outcomes[i] = outcome
            return outcomes
        finally:
            self._idle.put(process)


def _combine(rewards: list[Reward], groups: list[Group], outcomes: list[list[Outcomes]]) -> Scores:
    """`outcomes` is indexed by function, group and completion."""

    def empty() -> list[list[float | None]]:
        return [[None] * len(group.completions) for group in groups]

    total, parts = empty(), {reward.name: empty() for reward in rewards}
    failed, unknown = set(), set()
    rows_by_problem: dict[tuple[str, str], list[int]] = {}
    for reward, per_group in zip(rewards, outcomes, strict=True):
        for g, per_completion in enumerate(per_group):
            for c, outcome in enumerate(per_completion):
                if isinstance(outcome, Failure):
                    rows_by_problem.setdefault((reward.name, outcome.cause), []).append(
                        groups[g].row
                    )
                    failed.add((g, c))
                    if reward.weight:
                        unknown.add((g, c))
                    continue
                score, extras = outcome
                parts[reward.name][g][c] = score
                for key, value in extras.items():
                    if (part := f"{reward.name}/{key}") not in parts:
                        parts[part] = empty()
                    parts[part][g][c] = value
                if score is not None and reward.weight:
                    total[g][c] = (total[g][c] or 0.0) + reward.weight * score
    for g, c in unknown:
        total[g][c] = None
    return Scores(total, parts, _problems(rows_by_problem), len(failed))


def _problems(rows_by_problem: dict[tuple[str, str], list[int]]) -> list[str]:
    """A line per function and place: an exception's text often differs with each completion."""
    merged: dict[tuple[str, str], tuple[str, list[int]]] = {}
    for (name, cause), rows in rows_by_problem.items():
        merged.setdefault((name, cause.partition(": ")[0]), (cause, []))[1].extend(rows)
    return [
        f"{name} failed on row {rows[0]}"
        + (f" ({len(rows)} completions in all)" if len(rows) > 1 else "")
        + f": {cause}"
        for (name, _), (cause, rows) in merged.items()
    ][:_MAX_PROBLEMS]
