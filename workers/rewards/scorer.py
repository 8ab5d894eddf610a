"""Scores groups of completions with several weighted functions, in parallel processes."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from queue import LifoQueue

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import ONE_AT_A_TIME, Result, RewardRequest
from rlvlm.rewards.loading import Functions, Reward, load_rewards
from rlvlm.rewards.settings import RewardSettings
from rlvlm.workers.rewards.process import Failure, RewardProcess

#: What one function made of each completion of one group.
Outcomes = list[Result | Failure]
#: A group that is being scored, with a future for each function.
Job = tuple[RewardRequest, list[Future[Outcomes]]]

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


class Scorer(AbstractContextManager):
    def __init__(self, settings: RewardSettings, functions: Functions = None) -> None:
        self.rewards = load_rewards(settings, functions)
        self._timeout_s = settings.timeout_s
        self._has_worked: set[str] = set()
        count = settings.processes or max(1, min(8, (os.cpu_count() or 1) // 2))
        # A thread only waits for the process that it has borrowed.
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="reward")
        self._processes = [RewardProcess(self.rewards) for _ in range(count)]
        self._idle: LifoQueue[RewardProcess] = LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        try:
            self._processes[-1].start()  # A function that can't load there should fail now.
        except BaseException:
            self.close()
            raise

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
            for reward in self.rewards
        ]

    def score(self, groups: list[RewardRequest], forgiving: bool = False) -> Scores:
        columns = dict.fromkeys(key for group in groups for key in group.columns)
        return self.collect([self.submit(group, columns) for group in groups], forgiving)

    def submit(self, group: RewardRequest, columns: Iterable[str]) -> Job:
        """Starts scoring. As in a table, those of `columns` that the row lacks are None."""
        group = replace(group, columns=dict.fromkeys(columns) | group.columns)
        indices = range(len(self.rewards))
        return group, [self._threads.submit(self._run_group, index, group) for index in indices]

    def collect(self, jobs: Sequence[Job], forgiving: bool = False) -> Scores:
        """Raises if a function fails throughout, unless `forgiving` and it has worked before."""
        owners = {f: (i, group.row) for group, futures in jobs for i, f in enumerate(futures)}
        try:
            self._wait(owners)
        except KeyboardInterrupt:
            self.close()  # Otherwise Python would wait at exit for a thread whose function hangs.
            raise
        finally:
            for future in owners:
                future.cancel()
            # Through sys.stdout, which a progress bar redirects to the lines above itself.
            for process in self._processes:
                sys.stdout.write(process.take_printed())
        groups = [group for group, _ in jobs]
        outcomes = [[futures[i].result() for _, futures in jobs] for i in range(len(self.rewards))]
        for reward, found in zip(self.rewards, outcomes, strict=True):
            every = [(g.row, o) for g, own in zip(groups, found, strict=True) for o in own]
            failures = [(row, o) for row, o in every if isinstance(o, Failure)]
            excused = forgiving and reward.name in self._has_worked
            if failures and len(failures) == len(every) and not excused:
                raise _failed_throughout(reward, failures)
        return _combine(self.rewards, groups, outcomes)

    def _wait(self, owners: dict[Future[Outcomes], tuple[int, int]]) -> None:
        """`owners` has each future's function and row. Gives up on a function that only hangs."""
        hung: list[list[list[tuple[int, Failure]]]] = [[] for _ in self.rewards]
        for future in as_completed(owners):
            (index, row), outcomes = owners[future], future.result()
            late = [(row, o) for o in outcomes if isinstance(o, Failure) and o.timed_out]
            if len(late) == len(outcomes) and self.rewards[index].name not in self._has_worked:
                hung[index].append(late)
                if len(hung[index]) == _HUNG_GROUPS:
                    raise _failed_throughout(self.rewards[index], sum(hung[index], []))

    def _run_group(self, index: int, group: RewardRequest) -> Outcomes:
        """When a call for the whole group fails, finds the completions that are to blame."""
        reward = self.rewards[index]
        everyone = list(range(len(group.completions)))
        independent = reward.convention in ONE_AT_A_TIME
        process = self._idle.get()

        def call(indices: list[int], timeout_s: float = self._timeout_s) -> Outcomes:
            reply = process.call(index, group.select(indices), timeout_s)
            if isinstance(reply, Failure):
                return [reply] * len(indices)
            self._has_worked.add(reward.name)
            return list(reply)

        together = not independent or inspect.iscoroutinefunction(reward.function)
        try:
            if together and len(everyone) > 1:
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


def _failed_throughout(reward: Reward, failures: list[tuple[int, Failure]]) -> UserError:
    row, failure = min(failures, key=lambda pair: pair[0])
    return UserError(
        f"reward.functions: {reward.name}, called in the {reward.convention} convention, "
        f"failed on all {len(failures)} completions. Row {row}: {failure.cause}"
    )


def _combine(
    rewards: list[Reward], groups: list[RewardRequest], outcomes: list[list[Outcomes]]
) -> Scores:
    """`outcomes` is indexed by function, group and completion."""

    def empty() -> list[list[float | None]]:
        return [[None] * len(group.completions) for group in groups]

    total, parts = empty(), {reward.name: empty() for reward in rewards}
    # By function and place, since an exception's text often differs with each completion.
    failures: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    unknown = set()
    for reward, per_group in zip(rewards, outcomes, strict=True):
        for g, per_completion in enumerate(per_group):
            for c, outcome in enumerate(per_completion):
                if isinstance(outcome, Failure):
                    place = outcome.cause.partition(": ")[0]
                    failures[reward.name, place].append((groups[g].row, outcome.cause))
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
    problems = []
    for (name, _), ((row, cause), *others) in failures.items():
        count = f" ({len(others) + 1} completions in all)" if others else ""
        problems.append(f"{name} failed on row {row}{count}: {cause}")
    return Scores(total, parts, problems[:_MAX_PROBLEMS])
