"""Scores groups of completions with several weighted functions, in parallel processes."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count
from queue import LifoQueue

import cloudpickle

import rlvlm.rewards
from rlvlm.plugins.sources import Sources, read_sources, with_neighbours
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.loading import Functions, Reward, list_rewards
from rlvlm.rewards.runner import Runner, Scored
from rlvlm.rewards.scores import Scores, combine, require_a_score
from rlvlm.rewards.settings import RewardSettings
from rlvlm.workers.rewards.process import RewardProcess

#: A group that is being scored, with a future for each function.
Job = tuple[RewardRequest, list[Future[Scored]]]
#: A group that waits for one function, with its number in the order of submission.
_Task = tuple[int, RewardRequest, Future[Scored]]

_GROUPS_PER_MESSAGE = 32


class Scorer(AbstractContextManager):
    def __init__(
        self, settings: RewardSettings, functions: Functions = None, beside_env: bool = False
    ) -> None:
        rewards = list_rewards(settings, functions, beside_env)
        sources: Sources = {}
        for module in {reward.module or reward.home for reward in rewards} - {""}:
            sources |= with_neighbours(read_sources(module))
        pickled = cloudpickle.dumps((rewards, settings.kwargs))
        size = settings.processes or max(1, min(8, (os.cpu_count() or 1) // 2))
        # A thread only waits for the process that it has borrowed.
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="reward")
        self._processes = [RewardProcess(pickled, sources) for _ in range(size)]
        self._idle: LifoQueue[RewardProcess] = LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        self._queues: list[deque[_Task]] = [deque() for _ in rewards]
        try:
            if all(reward.source in rlvlm.rewards.__all__ for reward in rewards):
                build(rewards, settings.kwargs)  # No process is needed yet.
            else:
                rewards, found = self._processes[-1].start()
                sources |= found
        except BaseException:
            self.close()
            raise
        self.rewards: list[Reward] = rewards
        self._runners = [Runner(reward, settings.timeout_s) for reward in rewards]
        self._numbers = count()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for _, _, future in chain(*map(list, self._queues)):
            future.cancel()
        while self._processes:
            self._processes.pop().close()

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

    def submit(self, group: RewardRequest, columns: Iterable[str]) -> Job:
        """Starts scoring. As in a table, those of `columns` that the row lacks are None."""
        group = replace(group, columns=dict.fromkeys(columns) | group.columns)
        number = next(self._numbers)
        return group, [self._queue(index, number, group) for index in range(len(self.rewards))]

    def collect(self, jobs: Sequence[Job], forgiving: bool = False) -> Scores:
        """Raises if a function fails throughout, unless `forgiving` and it has worked before."""
        groups, outcomes = [group for group, _ in jobs], []
        try:
            self._wait([future for _, futures in jobs for future in futures])
            for index, reward in enumerate(self.rewards):
                own = [futures[index] for _, futures in jobs]
                # Groups from before the function was seen to want message lists are scored again.
                for i, future in enumerate(own):
                    if future.result()[1] - {reward.convention}:
                        own[i] = self._queue(index, next(self._numbers), groups[i])
                self._wait(own)
                outcomes.append([future.result()[0] for future in own])
        except KeyboardInterrupt:
            self.close()  # Otherwise Python would wait at exit for a thread whose function hangs.
            raise
        finally:
            # Through sys.stdout, which a progress bar redirects to the lines above itself.
            for process in self._processes:
                sys.stdout.write(process.take_printed())
        for runner, found in zip(self._runners, outcomes, strict=True):
            runner.health.reset()
            if not (forgiving and runner.health.proven):
                require_a_score(runner.reward, groups, found)
        return combine(self.rewards, groups, outcomes)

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
        self._queues[index].append((number, group, future))
        self._threads.submit(self._work, index)
        return future

    def _work(self, index: int) -> None:
        """Runs once for each queued group, and may find that an earlier run has taken it."""
        runner, queue = self._runners[index], self._queues[index]
        tasks: list[_Task] = []
        with suppress(IndexError):
            while len(tasks) < (_GROUPS_PER_MESSAGE if runner.health.is_quick else 1):
                if (task := queue.popleft())[2].running() or task[2].set_running_or_notify_cancel():
                    tasks.append(task)
        if not tasks:
            return
        process = self._idle.get()
        try:
            for scored in runner.run(partial(process.call, index), [task[1] for task in tasks]):
                number, group, future = tasks[0]
                runner.health.scored(number, group.row, scored[0])
                future.set_result(scored)
                del tasks[0]
            for task in reversed(tasks):
                queue.appendleft(task)
                self._threads.submit(self._work, index)
        except BaseException as error:
            for _, _, future in tasks:
                future.set_exception(error)
        finally:
            self._idle.put(process)
