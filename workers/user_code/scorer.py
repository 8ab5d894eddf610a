"""Scores groups of completions with several weighted functions, in a pool's processes."""

import asyncio
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from rlvlm.chat.conversation import plain
from rlvlm.data.rows import Row
from rlvlm.episode import Group
from rlvlm.plugins.sources import Sources, read_sources, with_neighbours
from rlvlm.rewards import trial
from rlvlm.rewards.building import build
from rlvlm.rewards.conventions import RewardRequest, StepRequest
from rlvlm.rewards.extras import PICTURES, Pictures, Server
from rlvlm.rewards.health import has_failed
from rlvlm.rewards.judge_settings import judges_among
from rlvlm.rewards.loading import BUILT_IN, JUDGE, Functions, list_rewards
from rlvlm.rewards.results import Failure
from rlvlm.rewards.runner import Call, Runner
from rlvlm.rewards.scores import Outcomes, Scores, TimedReply, combine, require_a_score
from rlvlm.settings.data import DataSettings
from rlvlm.settings.reward import RewardSettings
from rlvlm.workers.runtime.event_loop import together
from rlvlm.workers.runtime.slots import even_share
from rlvlm.workers.user_code import reward_calls
from rlvlm.workers.user_code.inline import pool_class
from rlvlm.workers.user_code.loading import LoadsInBackground
from rlvlm.workers.user_code.process import ProcessFailed
from rlvlm.workers.user_code.surroundings import Surroundings

#: Gives a served judge's address, after it has replaced a server that died.
FindServer = Callable[[], Awaitable[Server]]


class Graded(NamedTuple):
    """What each function made of one group."""

    request: RewardRequest
    by_function: list[Outcomes]


class Scorer(LoadsInBackground):
    def __init__(
        self,
        settings: RewardSettings,
        functions: Functions = None,
        beside_env: bool = False,
        needed: bool = True,
        data: DataSettings | None = None,
        trains: bool = False,
        in_this_process: bool = False,
    ) -> None:
        """`trains` says that steps will be scored, not only validations."""
        self.rewards = list_rewards(settings, functions, beside_env, needed)
        self._settings, self._data, self._trains = settings, data or DataSettings(), trains
        self.on_failure: str | float = settings.on_failure
        judges = judges_among(self.rewards, settings.kwargs)
        #: The judges that the run must serve itself.
        self.served = {name: judge for name, judge in judges.items() if judge.path}
        self._find_server: Mapping[str, FindServer] = {}
        self._servers: dict[str, Server] = {}

        self._has_own_code = any(reward.source not in BUILT_IN for reward in self.rewards)
        if not self._has_own_code:
            build(self.rewards, settings.kwargs)  # No process is needed yet.
        sources: Sources = {}
        for module in {reward.module or reward.home for reward in self.rewards} - {""}:
            sources |= with_neighbours(read_sources(module))
        processes = settings.processes or max(1, min(8, (os.cpu_count() or 1) // 2))
        load = partial(reward_calls.load, cloudpickle.dumps((self.rewards, settings.kwargs)))
        self._pool = pool_class(in_this_process)(
            "reward.functions", Surroundings(sources), load, most_idle=processes
        )
        self._in_this_process = in_this_process
        self._free_processes = asyncio.Semaphore(processes)
        self._async_groups = asyncio.Semaphore(settings.concurrency)
        #: How many groups each of the processes for `async` functions is scoring.
        self._async_loads = [0] * min(processes, settings.concurrency)
        self._slow_servers = {name: asyncio.Lock() for name in self.served}
        self._group_numbers = itertools.count()
        self._start_loading()

    async def use_servers(self, find_server: Mapping[str, FindServer]) -> None:
        self._find_server = find_server
        self._servers = {name: await find() for name, find in find_server.items()}

    async def decide_conventions(self, requests: Callable[[], Iterable[RewardRequest]]) -> None:
        """Tries each function whose signature fits both strings and message lists."""
        for index, reward in enumerate(self.rewards):
            if reward.undecided:
                if await trial.wants_messages(reward, requests(), partial(self._try_form, index)):
                    reward.convention, reward.reason = "trl_chat", "it reads message lists"
                reward.undecided = False
                self._pool.take_printed()  # It is about made-up completions.

    def extras_of(self, group: Group) -> dict[str, Any]:
        """The fields of a request that travel only if a function needs them."""
        extras: dict[str, Any] = {}
        row: Row | None = group.full_row
        if row and self.wanted & {*PICTURES} and (row.images or row.videos):
            media_only = replace(row, messages=[], prompt="", columns={})
            extras["pictures"] = Pictures(media_only, self._data)
        if "messages" in self.wanted:
            extras["turns"] = [*map(plain, group.messages)]
        return extras

    @property
    def may_log_metrics(self) -> bool:
        """Also through a helper, which a function may hand its `**kwargs` to."""
        pickles = (reward.source for reward in self.rewards if isinstance(reward.source, bytes))
        code = (*self._pool.surroundings.sources.values(), *pickles)
        return "log_metric" in self.wanted or any(b"log_metric" in text for text in code)

    def digests(self) -> dict[str, str]:
        """For each reward from a file or module, a hash of the source that it started with."""
        return {reward.name: reward.digest for reward in self.rewards if reward.digest}

    async def call_rewards(self, request: RewardRequest) -> Graded:
        """Calls the functions on one group. Raises UserError if one has stopped answering.

        Those that want a whole step have no outcomes until `call_step_rewards`.
        """
        number = next(self._group_numbers)

        async def outcomes_of(index: int) -> Outcomes:
            wants_the_step = self.rewards[index].scope == "step"
            return [] if wants_the_step else await self._call_reward(index, number, request)

        return Graded(request, await together(map(outcomes_of, range(len(self.rewards)))))

    async def call_step_rewards(self, batch: Sequence[Graded]) -> None:
        """Adds the outcomes of each function whose scope is `step`, from one call on the batch."""

        async def call(index: int) -> None:
            request = StepRequest.of([graded.request for graded in batch])
            outcomes = iter(await self._call_reward(index, next(self._group_numbers), request))
            for request_of_group, by_function in batch:
                count = len(request_of_group.completions)
                by_function[index] = [*itertools.islice(outcomes, count)]

        if batch:
            await together(call(i) for i, r in enumerate(self.rewards) if r.scope == "step")

    async def check_for_broken_rewards(
        self, batch: Sequence[Graded], is_validation: bool = False
    ) -> None:
        """Raises UserError if a batch's failures show that a function is broken.

        In a part of a validation, a greedy policy may well make a function
        fail on every row.
        """
        # Through sys.stdout, which a progress bar redirects to the lines above itself.
        sys.stdout.write(self._pool.take_printed())
        requests = [graded.request for graded in batch]
        for index, outcomes in enumerate(self.by_function(batch)):
            runner = self._runners[index]
            failed = [has_failed(outcome) for of_group in outcomes for outcome in of_group]
            if not runner.health.has_worked:
                if not (is_validation and self._trains):  # A step will show whether it is broken.
                    require_a_score(runner.reward, requests, outcomes)
            elif 2 * sum(failed) > len(failed):
                # When nothing works in a step, the cause may be the step's number.
                step_info = requests[0].step_info if all(failed) and not is_validation else None
                async with self._calling(index) as call:
                    await runner.confirm(call, self._servers, step_info)
            runner.health.reset()

    def by_function(self, batch: Sequence[Graded]) -> list[list[Outcomes]]:
        functions = range(len(self.rewards))
        return [[graded.by_function[index] for graded in batch] for index in functions]

    def combine(self, batch: Sequence[Graded]) -> Scores:
        return combine(self.rewards, [graded.request for graded in batch], self.by_function(batch))

    async def score_batch(
        self, requests: Sequence[RewardRequest], is_validation: bool = False
    ) -> Scores:
        """For `check`: scores made-up completions. A column that a row lacks is None."""
        blanks = dict.fromkeys(name for request in requests for name in request.columns)
        filled = [replace(request, columns=blanks | request.columns) for request in requests]
        batch = await together(map(self.call_rewards, filled))
        await self.call_step_rewards(batch)
        await self.check_for_broken_rewards(batch, is_validation)
        return self.combine(batch)

    async def _load(self) -> None:
        if self._has_own_code:
            self._pool.give_back(await self._pool.take())
            self.rewards, sources = self._pool.loaded
            self._pool.surroundings.sources |= sources
        for reward in self.rewards:
            if reward.is_async and not self._in_this_process:  # It starts while the model loads.
                self._pool.start_shared(JUDGE if reward.source == JUDGE else 0)
        #: Those of `extras` that any function names.
        self.wanted = {name for reward in self.rewards for name in reward.wanted}
        self._runners = [Runner(reward, self._settings.timeout_s) for reward in self.rewards]

    async def _close(self) -> None:
        await self._pool.close()

    async def _call_reward(self, index: int, number: int, request: RewardRequest) -> Outcomes:
        name = self.rewards[index].name
        outcomes = await self._attempt(index, number, request)
        if name in self._find_server and any(map(has_failed, outcomes)):
            self._servers = self._servers | {name: await self._find_server[name]()}
            outcomes = await self._attempt(index, next(self._group_numbers), request)
        return outcomes

    async def _attempt(self, index: int, number: int, request: RewardRequest) -> Outcomes:
        runner = self._runners[index]
        server = self._servers.get(runner.reward.name)
        is_slow = server is not None and server.is_slow
        async with (
            self._slow_servers[runner.reward.name] if is_slow else nullcontext(),
            self._calling(index) as call,
        ):
            if self._servers:
                request = replace(request, servers=self._servers)
            outcomes = await runner.score(call, request)
            before_training = self._trains and request.step_info.step == 0
            if runner.health.scored(number, request.row, outcomes, before_training):
                await runner.confirm(call, request.servers)
        runner.health.check()
        return outcomes

    @asynccontextmanager
    async def _calling(self, index: int) -> AsyncIterator[Call]:
        """Waits until one more group may be scored, and gives the way to call the function."""
        if self._in_this_process or not self.rewards[index].is_async:
            async with self._free_processes:
                yield partial(self._call_alone, index)
            return
        async with self._async_groups:
            loads = self._async_loads
            idlest = loads.index(min(loads))
            loads[idlest] += 1
            try:
                yield self._shared_caller(index, idlest)
            finally:
                loads[idlest] -= 1

    def _shared_caller(self, index: int, process_number: int) -> Call:
        """Calls an `async` function in a process that other groups call too."""
        reward, concurrency = self.rewards[index], self._settings.concurrency
        key: str | int = JUDGE  # One process, so that all requests learn of a server's rate limit.
        if reward.source != JUDGE:
            key = process_number
            concurrency = even_share(concurrency, len(self._async_loads), process_number)
        has_lost_the_process = False

        async def call(request: RewardRequest, timeout_s: float) -> TimedReply:
            nonlocal has_lost_the_process
            if not has_lost_the_process:
                args = index, reward.convention, request, timeout_s, concurrency
                try:
                    process = await self._pool.shared(key)
                    return await process.call(reward_calls.score_async, args, timeout_s + 1)
                except ProcessFailed:
                    has_lost_the_process = True
            # Any of that process's calls may have been to blame. Alone, the blame is clear.
            async with self._free_processes:
                return await self._call_alone(index, request, timeout_s)

        return call

    async def _call_alone(self, index: int, request: RewardRequest, timeout_s: float) -> TimedReply:
        args, start = (index, self.rewards[index].convention, request), time.monotonic()
        try:
            return await self._pool.call(reward_calls.score, args, timeout_s)
        except ProcessFailed as failed:
            cause = f"{failed} (reward.timeout_s)" if failed.timed_out else str(failed)
            return Failure(cause, failed.timed_out), time.monotonic() - start

    async def _try_form(self, index: int, convention: str, request: RewardRequest) -> trial.Attempt:
        timeout_s = self._settings.timeout_s * len(request.completions)
        try:
            async with self._free_processes:
                args = index, convention, request
                return await self._pool.call(reward_calls.try_form, args, timeout_s)
        except ProcessFailed as failed:
            return trial.Attempt(trial.HUNG if failed.timed_out else trial.FAILED)
