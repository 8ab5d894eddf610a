"""Decides which calls of one function give a group its scores, whatever goes wrong in them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.extras import Server, StepInfo
from rlvlm.rewards.health import Health, has_failed
from rlvlm.rewards.loading import JUDGE, Reward
from rlvlm.rewards.results import Failure
from rlvlm.rewards.scores import Outcomes, Reply, TimedReply, failure_of

#: Calls the function in a process, with a limit in seconds.
Call = Callable[[RewardRequest, float], Awaitable[TimedReply]]


class Runner:
    def __init__(self, reward: Reward, timeout_s: float) -> None:
        self.reward, self.health = reward, Health(reward.name, timeout_s)
        self._timeout_s = timeout_s
        self._has_scored_several = False
        self._confirming = asyncio.Lock()

    async def score(self, call: Call, request: RewardRequest) -> Outcomes:
        """Scores the group in one call, or in one for each completion, as the function needs.

        If the group's call fails, each completion is scored alone, to find those that are to blame.
        """
        everyone = list(range(len(request.completions)))
        independent = self.reward.is_independent

        async def outcomes_of(indices: list[int], timeout_s: float) -> list:
            reply = await self._call(call, request.select(indices), timeout_s)
            return [reply] * len(indices) if isinstance(reply, Failure) else [*reply]

        # Such a function compares completions, so what it gives for one alone is no score.
        needs_all, failure = self.reward.scope == "step", None
        # The process of an `async` function makes the calls for single completions side by side.
        if len(everyone) > 1 and (self.reward.is_async or not independent):
            timeout_s = self._timeout_s if independent else self.health.deadline(len(everyone))
            for _ in range(2 if needs_all else 1):  # One passing fault must not cost a whole step.
                if not isinstance(reply := await self._call(call, request, timeout_s), Failure):
                    self._has_scored_several = True
                    return reply
                failure = reply
        outcomes = [(await outcomes_of([index], self._timeout_s))[0] for index in everyone]
        innocent = [index for index in everyone if not isinstance(outcomes[index], Failure)]
        if needs_all and failure and len(innocent) < 2:  # It may just be unable to take one alone.
            return [failure] * len(everyone)
        if len(innocent) > 1 and not independent:
            # Together again, because a function may compare the completions of a group.
            again = await outcomes_of(innocent, self._timeout_s * len(innocent))
            if not failure_of(again):
                self._has_scored_several = True
            elif not needs_all and (self._has_scored_several or innocent != everyone):
                # It fails by chance, and those that passed alone must not take the blame.
                return outcomes
            for index, outcome in zip(innocent, again, strict=True):
                outcomes[index] = outcome
        return outcomes

    async def confirm(
        self, call: Call, servers: dict[str, Server], step_info: StepInfo | None = None
    ) -> None:
        """Repeats a call that worked, at its own step or at `step_info`. Raises if it fails now."""
        async with self._confirming:
            if not (proven := self.health.proven):
                return
            request = replace(proven, servers=servers, step_info=step_info or proven.step_info)
            count = 1 if self.reward.is_independent else len(proven.completions)
            # The built-in judge makes its own retries.
            repeats = 1 if self.reward.source == JUDGE else self.health.repeats
            for attempt in range(1, repeats + 1):
                reply, _ = await self._watched(call, request, self.health.deadline(count))
                if self.health.repeated(reply, is_last=attempt == repeats):
                    return
        self.health.check()

    async def _call(self, call: Call, request: RewardRequest, timeout_s: float) -> Reply:
        reply, seconds = await self._watched(call, request, timeout_s)
        if self.reward.is_independent and not isinstance(reply, Failure) and not failure_of(reply):
            # Only the completions that got a score are worth repeating later.
            request = request.select(
                [i for i, result in enumerate(reply) if not has_failed(result)]
            )
        is_suspect = self.health.ended(request, failure_of(reply) or reply, seconds)
        # A judge that the run serves itself is replaced instead, if its server has ended.
        if is_suspect and self.reward.name not in request.servers:
            await self.confirm(call, request.servers)
        return reply

    async def _watched(self, call: Call, request: RewardRequest, timeout_s: float) -> TimedReply:
        """Tells the user if the function stays silent for long."""
        self.health.check()
        loop, start = asyncio.get_running_loop(), time.monotonic()
        reminder: asyncio.TimerHandle

        def remind() -> None:
            nonlocal reminder
            self.health.still_running(start)
            reminder = loop.call_later(self.health.reminder_s, remind)

        reminder = loop.call_later(self.health.reminder_s, remind)
        try:
            return await call(request, timeout_s)
        finally:
            reminder.cancel()
