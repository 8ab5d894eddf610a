"""Scores groups of completions with several weighted functions, in parallel processes."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from itertools import chain, count

import cloudpickle

from rlvlm.data.rows import Row
from rlvlm.plugins.sources import Sources, read_sources, with_neighbours
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.extras import PICTURES, Clock, Pictures, Server
from rlvlm.rewards.health import has_failed
from rlvlm.rewards.judge_settings import judges_among
from rlvlm.rewards.loading import BUILT_IN, JUDGE, Functions, Reward, list_rewards
from rlvlm.rewards.runner import Ask, Runner, Scored
from rlvlm.rewards.scores import Outcomes, Scores, combine, require_a_score
from rlvlm.settings.data import DataSettings
from rlvlm.settings.reward import RewardSettings
from rlvlm.workers.rewards.pool import Pool

#: A group that is being scored, with a future for each function.
Job = tuple[RewardRequest, list[Future[Scored]]]
#: A group that waits for one function, with its number in the order of submission.
_Task = tuple[int, RewardRequest, Future[Scored]]

_GROUPS_PER_MESSAGE = 32


class Scorer(AbstractContextManager):
    def __init__(
        self,
        settings: RewardSettings,
        functions: Functions = None,
        beside_env: bool = False,
        needed: bool = True,
        data: DataSettings | None = None,
        trains: bool = False,
    ) -> None:
        """`trains` says that steps will be scored, and not only validations."""
        rewards = list_rewards(settings, functions, beside_env, needed)
        judges = judges_among(rewards, settings.kwargs)
        #: The judges that the run must serve itself.
        self.served = {name: judge for name, judge in judges.items() if judge.path}
        self.on_failure: str | float = settings.on_failure
        self.clock, self._data = Clock(), data or DataSettings()
        self._trains = trains
        self._finders: Mapping[str, Callable[[], Server]] = {}
        self._servers: dict[str, Server] = {}
        sources: Sources = {}
        for module in {reward.module or reward.home for reward in rewards} - {""}:
            sources |= with_neighbours(read_sources(module))
        self._pool = Pool(settings, cloudpickle.dumps((rewards, settings.kwargs)), sources)
        # A thread only waits for a process. `async` functions have their own, one for each group.
        self._threads = [
            ThreadPoolExecutor(size, thread_name_prefix="reward")
            for size in (self._pool.size, settings.concurrency)
        ]
        self._queues: list[deque[_Task]] = [deque() for _ in rewards]
        self._one_group = [threading.Lock() for _ in rewards]
        try:
            if all(reward.source in BUILT_IN for reward in rewards):
                build(rewards, settings.kwargs)  # No process is needed yet.
            else:
                rewards, found = self._pool.plain[-1].start()
                sources |= found
            # They start while the model loads. A quick function may never need more than one.
            if judges:
                self._pool.judges.start()
            if any(reward.is_async and reward.name not in judges for reward in rewards):
                self._pool.loops[0].start()
        except BaseException:
            self.close()
            raise
        self.rewards: list[Reward] = rewards
        #: Those of `extras` that any function names.
        self.wanted = {name for reward in rewards for name in reward.wanted}
        self._runners = [Runner(reward, settings.timeout_s) for reward in rewards]
        self._numbers = count()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for threads in self._threads:
            threads.shutdown(wait=False, cancel_futures=True)
        for _, _, future in chain(*map(list, self._queues)):
            future.cancel()
        self._pool.close()

    def use_servers(self, finders: Mapping[str, Callable[[], Server]]) -> None:
        """Each finder gives a served judge's address, once it has replaced a server that died."""
        self._finders, self._servers = finders, {name: find() for name, find in finders.items()}

    def pictures_of(self, row: Row | None) -> Pictures | None:
        """None unless a function needs them, since they travel with each call."""
        if not (row and self.wanted & {*PICTURES} and (row.images or row.videos)):
            return None
        return Pictures(replace(row, messages=[], prompt="", columns={}), self._data)

    def describe(self) -> list[str]:
        return [reward.describe() for reward in self.rewards]

    def digests(self) -> dict[str, str]:
        """For each reward from a file or module, a hash of the source that it started with."""
        return {reward.name: reward.digest for reward in self.rewards if reward.digest}

    def check(self) -> None:
        """Raises UserError if a function has stopped answering."""
        for runner in self._runners:
            runner.health.check()

    def score(self, groups: list[RewardRequest], forgiving: bool = False) -> Scores:
        columns = dict.fromkeys(key for group in groups for key in group.columns)
        return self.collect([self.submit(group, columns) for group in groups], forgiving)

    def submit(self, group: RewardRequest, columns: Iterable[str], step: int = 0) -> Job:
        """Starts scoring. As in a table, those of `columns` that the row lacks are None."""
        clock = self.clock
        if step > clock.step:  # The group was sampled ahead, for that step.
            clock = Clock(step, clock.trainer_state._replace(global_step=step - 1))
        group = replace(group, columns=dict.fromkeys(columns) | group.columns, clock=clock)
        number = next(self._numbers)
        return group, [self._queue(index, number, group) for index in range(len(self.rewards))]

    def collect(self, jobs: Sequence[Job], forgiving: bool = False) -> Scores:
        """Raises if a function is broken. `forgiving` is for a part of a validation, where a
        greedy policy may well make it fail on every row."""
        groups, outcomes = [group for group, _ in jobs], []
        try:
            self._wait([future for _, futures in jobs for future in futures])
            for index, reward in enumerate(self.rewards):
                own = [futures[index] for _, futures in jobs]
                # What a server's death cost is scored again.
                lost = self._lost_to_a_server(reward.name, own)
                # So are groups from before the function was seen to want message lists.
                for i, future in enumerate(own):
                    if i in lost or future.result()[1] - {reward.convention}:
                        own[i] = self._queue(index, next(self._numbers), groups[i])
                self._wait(own)
                outcomes.append([future.result()[0] for future in own])
                self._require_working(index, groups, outcomes[-1], forgiving)
        except KeyboardInterrupt:
            self.close()  # Otherwise Python would wait at exit for a thread whose function hangs.
            raise
        finally:
            # Through sys.stdout, which a progress bar redirects to the lines above itself.
            sys.stdout.write(self._pool.take_printed())
        for runner in self._runners:
            runner.health.reset()
        return combine(self.rewards, groups, outcomes)

    def _require_working(
        self, index: int, groups: list[RewardRequest], found: list[Outcomes], forgiving: bool
    ) -> None:
        runner = self._runners[index]
        failed = [has_failed(outcome) for outcomes in found for outcome in outcomes]
        if not runner.health.has_worked:
            if not (forgiving and self._trains):  # A step will show whether it is broken.
                require_a_score(runner.reward, groups, found)
        elif 2 * sum(failed) > len(failed):
            # When nothing works in a step, the cause may be the step's number.
            clock = groups[0].clock if all(failed) and not forgiving else None
            with self._process_for(index) as ask:
                runner.confirm(ask, self._servers, clock)

    def _is_before_training(self) -> bool:
        return self._trains and self.clock.step == 0

    def _process_for(self, index: int) -> AbstractContextManager[Ask]:
        if self.rewards[index].is_async:
            return self._pool.shared(index, is_judge=self.rewards[index].source == JUDGE)
        return self._pool.borrowed(index)

    def _lost_to_a_server(self, name: str, futures: list[Future[Scored]]) -> set[int]:
        if name not in self._finders:
            return set()
        failed = {
            index
            for index, future in enumerate(futures)
            if any(map(has_failed, future.result()[0]))
        }
        if failed:
            self._servers = self._servers | {name: self._finders[name]()}
        return failed

    def _wait(self, futures: list[Future]) -> None:
        try:
            for future in futures:
                future.result()
                self.check()
        finally:
            for future in futures:
                future.cancel()

    def _queue(self, index: int, number: int, group: RewardRequest) -> Future[Scored]:
        future: Future[Scored] = Future()
        group = replace(group, servers=self._servers) if self._servers else group
        self._queues[index].append((number, group, future))
        self._threads[self.rewards[index].is_async].submit(self._work, index)
        return future

    def _work(self, index: int) -> None:
        """Runs once for each queued group, and may find that an earlier run has taken it."""
        runner, queue = self._runners[index], self._queues[index]
        tasks: list[_Task] = []
        is_async, server = runner.reward.is_async, self._servers.get(runner.reward.name)
        most = _GROUPS_PER_MESSAGE if runner.health.is_quick and not is_async else 1
        with suppress(IndexError):
            while len(tasks) < most:
                if (task := queue.popleft())[2].running() or task[2].set_running_or_notify_cancel():
                    tasks.append(task)
        if not tasks:
            return
        try:
            with (
                self._one_group[index] if server and server.is_slow else nullcontext(),
                self._process_for(index) as ask,
            ):
                for scored in runner.run(ask, [task[1] for task in tasks]):
                    number, group, future = tasks[0]
                    is_early = self._is_before_training()
                    if runner.health.scored(number, group.row, scored[0], is_early):
                        runner.confirm(ask, group.servers)
                    future.set_result(scored)
                    del tasks[0]
            for task in reversed(tasks):
                queue.appendleft(task)
                self._threads[is_async].submit(self._work, index)
        except BaseException as error:
            for _, _, future in tasks:
                future.set_exception(error)
