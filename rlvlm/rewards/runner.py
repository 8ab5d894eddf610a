"""Decides which calls of one function give a group its scores, whatever goes wrong in them."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rlvlm import console
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.extras import Clock, Server
from rlvlm.rewards.health import Health, has_failed
from rlvlm.rewards.loading import JUDGE, Reward
from rlvlm.rewards.scores import Failure, Outcomes, Reply, failure_of
from rlvlm.rewards.watching import Answer, Form, Signs, Watcher

#: A call's convention, form and completions.
Call = tuple[str, Form, RewardRequest]
#: Makes calls in one process, given a limit and what to do while waiting. It answers the first
#: call, and those that it reaches within a moment. A hang or a crash loses them all.
Ask = Callable[[list[Call], float, Callable[[], None]], list[Answer] | Failure]
#: A group's outcomes, and the conventions that gave them.
Scored = tuple[Outcomes, set[str]]


class Runner:
    """Several threads may use it at once, each with a process of its own."""

    def __init__(self, reward: Reward, timeout_s: float) -> None:
        self.reward, self.health = reward, Health(reward.name, timeout_s)
        self._timeout_s = timeout_s
        self._watcher = Watcher(reward.declares_strings or reward.convention == "trl")
        self._independent = reward.is_independent
        self._has_scored_several = False
        self._confirming = threading.Lock()

    def run(self, ask: Ask, groups: list[RewardRequest]) -> list[Scored]:
        """Scores the first group. A quick function's calls share a message, and may reach more."""
        parts = [(g, part) for g, group in enumerate(groups) for part in self._parts(group)]
        ahead: list[dict[tuple[int, ...], tuple[Call, Answer]]] = [{} for _ in groups]
        if self.health.is_quick and len(parts) > 1:
            calls = [self._usual_call(groups[g].select(part)) for g, part in parts]
            limit = self.health.deadline(max(len(part) for _, part in parts))
            answers = self._ask(ask, calls, limit)
            if isinstance(answers, Failure):
                self.health.is_quick, answers = False, []
            for (g, part), call, answer in zip(parts, calls, answers, strict=False):
                ahead[g][tuple(part)] = call, answer
        reached = 1 + max((g for g, answered in enumerate(ahead) if answered), default=0)
        return [self._score(ask, groups[g], ahead[g]) for g in range(reached)]

    def confirm(self, ask: Ask, servers: dict[str, Server], clock: Clock | None = None) -> None:
        """Repeats a call that worked, at its own step or at `clock`. Raises if it fails now."""
        with self._confirming:
            if not (proven := self.health.proven):
                return
            call = self._usual_call(replace(proven, servers=servers, clock=clock or proven.clock))
            count = 1 if self._independent else len(proven.completions)
            # The built-in judge makes its own retries.
            repeats = 1 if self.reward.source == JUDGE else self.health.repeats
            for attempt in range(1, repeats + 1):
                reply = self._one(ask, call, self.health.deadline(count))[0]
                if self.health.repeated(reply, is_last=attempt == repeats):
                    return
        self.health.check()

    def _parts(self, group: RewardRequest) -> list[list[int]]:
        everyone = list(range(len(group.completions)))
        alone = self._independent and not self.reward.is_async
        return [[i] for i in everyone] if alone or len(everyone) < 2 else [everyone]

    def _score(self, ask: Ask, group: RewardRequest, ahead: dict) -> Scored:
        """When a call for the whole group fails, finds the completions that are to blame."""
        everyone, conventions = list(range(len(group.completions))), set()

        def replied(part: list[int], limit: float) -> Reply:
            made = ahead.pop(tuple(part), None)
            reply, convention = self._call(ask, group, part, limit, made)
            conventions.add(convention)
            return reply

        def call(part: list[int], limit: float) -> Outcomes:
            reply = replied(part, limit)
            return [reply] * len(part) if isinstance(reply, Failure) else reply

        if len(everyone) > 1 and self._parts(group) == [everyone]:
            limit = self._timeout_s if self._independent else self.health.deadline(len(everyone))
            if not isinstance(whole := replied(everyone, limit), Failure):
                self._has_scored_several = True
                return whole, conventions
        outcomes = [call([i], self._timeout_s)[0] for i in everyone]
        innocent = [i for i in everyone if not isinstance(outcomes[i], Failure)]
        if len(innocent) > 1 and not self._independent:
            # Together again, because a function may compare the completions of a group.
            again = call(innocent, self._timeout_s * len(innocent))
            if not failure_of(again):
                self._has_scored_several = True
            elif self._has_scored_several or innocent != everyone:
                # It fails by chance, and those that passed alone must not take the blame.
                return outcomes, conventions
            for i, outcome in zip(innocent, again, strict=True):
                outcomes[i] = outcome
        return outcomes, conventions

    def _call(
        self,
        ask: Ask,
        whole: RewardRequest,
        part: list[int],
        limit: float,
        made: tuple[Call, Answer] | None,
    ) -> tuple[Reply, str]:
        """The reply, and the convention that gave it."""
        call = made[0] if made else self._usual_call(whole.select(part))
        convention, _, group = call
        reply, _, seconds = made[1] if made else self._one(ask, call, limit)

        def attempt(form: Form) -> tuple[Reply, Signs]:
            called_as = "trl_chat" if form == "messages" else convention
            return self._one(ask, (called_as, form, group), limit)[:2]

        if self._is_watched(convention, group):
            reply, wants_messages = self._watcher.settle(reply, attempt)
            if wants_messages:
                convention = "trl_chat"
                self._switch()
        if self._independent and not isinstance(reply, Failure) and not failure_of(reply):
            # Only these are worth repeating later.
            group = group.select([i for i, outcome in enumerate(reply) if not has_failed(outcome)])
        is_suspect = self.health.ended(group, failure_of(reply) or reply, seconds)
        # The run's own server is replaced when the scores are collected.
        if is_suspect and self.reward.name not in group.servers:
            self.confirm(ask, group.servers)
        return reply, convention

    def _is_watched(self, convention: str, group: RewardRequest) -> bool:
        gets_strings = isinstance(group.prompt, str) or convention != "trl"
        return self.reward.undecided and convention != "trl_chat" and gets_strings

    def _usual_call(self, group: RewardRequest) -> Call:
        return self.reward.convention, "plain", group

    def _switch(self) -> None:
        if self.reward.convention != "trl_chat":
            self.reward.convention, self.reward.reason = "trl_chat", "it reads message lists"
            console.say(f"Reward {self.reward.describe()}")

    def _one(self, ask: Ask, call: Call, limit: float) -> Answer:
        start = time.monotonic()
        answers = self._ask(ask, [call], limit)
        if isinstance(answers, Failure):
            return answers, Signs(), time.monotonic() - start
        return answers[0]

    def _ask(self, ask: Ask, calls: list[Call], limit: float) -> list[Answer] | Failure:
        self.health.check()
        return ask(calls, limit, partial(self.health.waiting, time.monotonic()))
