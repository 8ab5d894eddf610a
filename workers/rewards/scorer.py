"""Scores groups of completions with several weighted functions, in parallel processes."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import count
from queue import LifoQueue

import cloudpickle

import rlvlm.rewards
from rlvlm import console
from rlvlm.plugins.sources import Sources, read_neighbours, read_sources
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import ONE_AT_A_TIME, RewardRequest
from rlvlm.rewards.health import Health
from rlvlm.rewards.loading import Functions, Reward, list_rewards
from rlvlm.rewards.scores import Failure, Outcomes, Reply, Scores, combine, require_a_score
from rlvlm.rewards.settings import RewardSettings
from rlvlm.rewards.watching import Form, Signs, Watcher
from rlvlm.workers.rewards import worker
from rlvlm.workers.rewards.process import RewardProcess

#: A group that is being scored. Each function has a future of its outcomes and their conventions.
Job = tuple[RewardRequest, list[Future[tuple[Outcomes, set[str]]]]]


class Scorer(AbstractContextManager):
    def __init__(self, settings: RewardSettings, functions: Functions = None) -> None:
        rewards = list_rewards(settings, functions)
        sources: Sources = {}
        for spec in {reward.spec for reward in rewards if reward.spec}:
            sources |= read_neighbours(spec) | read_sources(spec)
        pickled = cloudpickle.dumps((rewards, settings.kwargs))
        size = settings.processes or max(1, min(8, (os.cpu_count() or 1) // 2))
        # A thread only waits for the process that it has borrowed.
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="reward")
        self._processes = [RewardProcess(pickled, sources) for _ in range(size)]
        self._idle: LifoQueue[RewardProcess] = LifoQueue()
        for process in self._processes:
            self._idle.put(process)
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
        self._timeout_s, self._numbers = settings.timeout_s, count()
        self._health = [Health(reward.name, settings.timeout_s) for reward in self.rewards]
        self._watchers = [Watcher(reward.declares_strings) for reward in self.rewards]

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        while self._processes:
            self._processes.pop().close()

    def describe(self) -> list[str]:
        return [reward.describe() for reward in self.rewards]

    def digests(self) -> dict[str, str]:
        """For each reward from a file or module, a hash of the source that it started with."""
        return {reward.name: reward.digest for reward in self.rewards if reward.digest}

    def check(self) -> None:
        """Raises UserError if a function has stopped answering."""
        for health in self._health:
            health.check()

    def score(self, groups: list[RewardRequest], forgiving: bool = False) -> Scores:
        columns = dict.fromkeys(key for group in groups for key in group.columns)
        return self.collect([self.submit(group, columns) for group in groups], forgiving)

    def submit(self, group: RewardRequest, columns: Iterable[str]) -> Job:
        """Starts scoring. As in a table, those of `columns` that the row lacks are None."""
        group = replace(group, columns=dict.fromkeys(columns) | group.columns)
        run = partial(self._threads.submit, self._run_group, next(self._numbers), group)
        return group, [run(index) for index in range(len(self.rewards))]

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
                        number = next(self._numbers)
                        own[i] = self._threads.submit(self._run_group, number, groups[i], index)
                self._wait(own)
                outcomes.append([future.result()[0] for future in own])
        except KeyboardInterrupt:
            self.close()  # Otherwise Python would wait at exit for a thread whose function hangs.
            raise
        finally:
            # Through sys.stdout, which a progress bar redirects to the lines above itself.
            for process in self._processes:
                sys.stdout.write(process.take_printed())
        for reward, health, found in zip(self.rewards, self._health, outcomes, strict=True):
            health.reset()
            if not (forgiving and health.proven):
                require_a_score(reward, groups, found)
        return combine(self.rewards, groups, outcomes)

    def _wait(self, futures: list[Future]) -> None:
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        finally:
            for future in futures:
                future.cancel()

    def _run_group(
        self, number: int, group: RewardRequest, index: int
    ) -> tuple[Outcomes, set[str]]:
        """When a call for the whole group fails, finds the completions that are to blame."""
        reward, health = self.rewards[index], self._health[index]
        everyone = list(range(len(group.completions)))
        independent = reward.convention in ONE_AT_A_TIME
        process, conventions = self._idle.get(), set()

        def call(indices: list[int], timeout_s: float) -> Outcomes:
            reply, convention = self._call(process, index, group.select(indices), timeout_s)
            conventions.add(convention)
            return [reply] * len(indices) if isinstance(reply, Failure) else list(reply)

        try:
            together = reward.is_async or not independent
            # A quick function of one completion is run on all in one message, within one limit.
            if len(everyone) > 1 and (together or health.is_quick()):
                outcomes = call(everyone, health.deadline(len(everyone) if together else 1))
                if not isinstance(outcomes[0], Failure):
                    return outcomes, conventions
            outcomes = [call([i], self._timeout_s)[0] for i in everyone]
            innocent = [i for i in everyone if not isinstance(outcomes[i], Failure)]
            if len(innocent) > 1 and not independent:
                # Together again, because a function may compare the completions of a group.
                again = call(innocent, self._timeout_s * len(innocent))
                for i, outcome in zip(innocent, again, strict=True):
                    outcomes[i] = outcome
            health.scored(number, group.row, outcomes)
            self.check()
            return outcomes, conventions
        finally:
            self._idle.put(process)

    def _call(
        self, process: RewardProcess, index: int, group: RewardRequest, timeout_s: float
    ) -> tuple[Reply, str]:
        """The reply, and the convention that gave it."""
        reward, health = self.rewards[index], self._health[index]
        convention = reward.convention

        def attempt(
            form: Form, group: RewardRequest = group, timeout_s: float = timeout_s
        ) -> tuple[Reply, Signs]:
            self.check()
            if not process.is_ready():
                process.start()
            called_as = "trl_chat" if form == "messages" else convention
            arguments = index, called_as, form, cloudpickle.dumps(group)
            answer = process.ask(worker.call, arguments, timeout_s, partial(health.waiting, start))
            return (answer, Signs()) if isinstance(answer, Failure) else answer

        start = time.monotonic()
        has_strings = convention != "trl" or isinstance(group.prompt, str)
        if reward.undecided and convention != "trl_chat" and has_strings:
            reply, wants_messages = self._watchers[index].call(attempt)
            if wants_messages:
                known, convention = reward.convention == "trl_chat", "trl_chat"
                reward.convention, reward.reason = convention, "it reads message lists"
                if not known:
                    console.say(f"Reward {reward.describe()}")
        else:
            reply, _ = attempt("plain")
        if health.ended(start, group, reply) and (proven := health.proven):
            health.repeated(attempt("plain", proven, health.deadline(len(proven.completions)))[0])
        return reply, convention
