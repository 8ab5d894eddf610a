"""A host of agents: each runs in a process of its own, and all call one endpoint on its node."""

import asyncio
import secrets
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from rlvlm.agents.calls import ChatCall, EndpointSetup, Outcome, Refusal, Reply, Traffic
from rlvlm.agents.running import TAIL_BYTES, Access, Task, tail
from rlvlm.data.rows import Row
from rlvlm.errors import UserError
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.user_code import agent_calls, endpoint_calls
from rlvlm.workers.user_code.env_setup import EnvSetup
from rlvlm.workers.user_code.inline import pool_class
from rlvlm.workers.user_code.pool import ProcessPool
from rlvlm.workers.user_code.process import ProcessFailed, UserProcess
from rlvlm.workers.user_code.surroundings import Surroundings


class EndpointLost:
    """An event: the endpoint's process has died, for which no agent is to blame."""


Event = ChatCall | Outcome | EndpointLost


def _new_key() -> str:
    return f"sk-rlvlm-0{secrets.token_hex(24)}"  # In a shape that `redact` knows.


class AgentHost:
    """Like `EnvHost`, except that its methods are `RunningAgent`'s."""

    def __init__(self, setup: EnvSetup) -> None:
        self.settings = env = setup.env
        #: What the user's code gets when it is first imported. The endpoint fills in its URL.
        self._import_access = Access("", _new_key())
        load = partial(agent_calls.load, setup.code, setup.data, self._import_access)
        name = "env.agent" if setup.code.agent else "env.command"
        most_idle = env.concurrency if env.reuse_processes else 0
        self.pool = pool_class(setup.in_this_process)(
            name, setup.surroundings, load, most_idle, forks=True
        )
        served = EndpointSetup(
            env.max_request_mb,
            setup.data,
            self.pool.folder,
            self._import_access.api_key,
        )
        start = partial(endpoint_calls.start, served)
        self._endpoints = ProcessPool("the agents' endpoint", Surroundings({}), start, 0)
        self._serving: dict[UserProcess, asyncio.Task[None]] = {}
        self._agents: dict[int, RunningAgent] = {}
        self._ending: set[asyncio.Task[None]] = set()

    @property
    def base_url(self) -> str:
        return self._endpoints.loaded

    async def load(self) -> None:
        """Imports the user's code now, so that a mistake in it shows early."""
        await self.endpoint()
        try:
            (await self.pool.take()).stop()
        except UserError as error:
            raise UserError(f"{error}\n{self.pool.take_printed()[-1000:]}".strip()) from None

    async def endpoint(self) -> tuple[UserProcess, Access]:
        """Its process, which is started again if it has died, and a new key for it."""
        process = await self._endpoints.shared("endpoint")
        if process not in self._serving:
            self._serving[process] = asyncio.create_task(_serve(process))
            self._import_access.base_url = self.base_url
        return process, Access(self.base_url, _new_key())

    async def run_method(self, lease: int, method: Callable[..., Any], args: tuple) -> Any:
        if method is RunningAgent.start:
            self._agents[lease] = RunningAgent(self)
        try:
            # Ray may deliver a call after its lease's release.
            return await method(agent, *args) if (agent := self._agents.get(lease)) else None
        except ProcessFailed:
            return EndpointLost()
        finally:
            sys.stdout.write(self.pool.take_printed() + self._endpoints.take_printed())

    def release(self, lease: int, has_ended_well: bool) -> None:
        if agent := self._agents.pop(lease, None):
            self._ending.add(task := asyncio.create_task(agent.end()))
            task.add_done_callback(self._ending.discard)

    async def close(self) -> None:
        """Returns once every agent has ended, or been killed."""
        for lease in [*self._agents]:
            self.release(lease, False)
        await asyncio.gather(*self._ending)
        await cancel(self._serving.values())
        printed = await self._endpoints.close()  # First, since it writes to the other's folder.
        sys.stdout.write(printed + await self.pool.close())


async def _serve(process: UserProcess) -> None:
    with suppress(ProcessFailed):
        await process.call(endpoint_calls.serve)


class RunningAgent:
    """One episode's agent. A method raises ProcessFailed if the endpoint has died."""

    def __init__(self, host: AgentHost) -> None:
        self._host, self._pool, self._timeout_s = host, host.pool, host.settings.timeout_s
        self._events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._trace = host.pool.folder / f"{uuid.uuid4().hex}.trace"
        self._tasks: list[asyncio.Task[None]] = []
        self._endpoint: UserProcess | None = None
        self._process: UserProcess | None = None
        self._key, self._open_calls, self._has_called = "", 0, False
        #: Counts the time between two calls.
        self._watch: asyncio.Task[None] | None = None
        #: Why it was stopped, if it was.
        self._stopped_by: Outcome | None = None

    async def start(self, row: Row, seed: int, group_seed: int) -> None:
        self._spawn(self._run(row, seed, group_seed))

    async def next_event(self, wait_s: float) -> Event | None:
        """Each call, and then how the agent ended. None if nothing has happened in `wait_s`."""
        try:
            async with asyncio.timeout(wait_s):
                event = await self._events.get()
        except TimeoutError:
            return None
        if isinstance(event, Exception):
            raise event
        return event

    async def accept(self, number: int) -> None:
        await self._ask("accept", number)

    async def answer(self, number: int, answer: Reply | Refusal) -> None:
        await self._ask("answer", number, answer)
        self._open_calls -= 1
        self._restart_watch()

    async def finish(self) -> Traffic:
        """Its key stops working."""
        await cancel(self._tasks)
        return await self._ask("close") if self._key else Traffic()

    async def end(self) -> None:
        with suppress(ProcessFailed):
            await self.finish()
        if self._process:
            self._pool.give_back(self._process, self._host.settings.reuse_processes)
        self._trace.unlink(missing_ok=True)

    def _spawn(self, work: Any) -> asyncio.Task[None]:
        """Runs it in the background. The driver gets any error as the next event."""

        def pass_on_error(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._events.put_nowait(error)

        self._tasks = [task for task in self._tasks if not task.done()]
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(pass_on_error)
        return task

    async def _run(self, row: Row, seed: int, group_seed: int) -> None:
        self._endpoint, access = await self._host.endpoint()
        self._key = access.api_key
        await self._ask("open", self._host.settings.max_images + len(row.images))
        self._process = process = await self._pool.take()
        self._spawn(self._pass_on_calls())
        self._restart_watch()
        task = Task(row, seed, group_seed, access, self._trace)
        try:
            outcome = await process.call(agent_calls.run, [task])
        except ProcessFailed as failed:
            outcome = self._stopped_by or Outcome(failure=str(failed))
        if outcome.failure:
            with suppress(OSError), self._trace.open("rb") as file:
                outcome.trace = tail(file, 2 * TAIL_BYTES)  # Its errors, and its output.
        self._events.put_nowait(outcome)

    async def _pass_on_calls(self) -> None:
        while event := await self._ask("next_event"):
            if isinstance(event, Refusal):
                self._stop(Outcome(failure=f"its calls were refused again and again: {event}"))
            elif isinstance(event, ChatCall):
                self._open_calls += 1
                self._has_called = True
                self._restart_watch()
                self._events.put_nowait(event)
            else:
                raise event

    def _restart_watch(self) -> None:
        """An agent that waits for a reply is never late."""
        if self._watch:
            self._watch.cancel()
        self._watch = None if self._open_calls else self._spawn(self._stop_when_late())

    async def _stop_when_late(self) -> None:
        assert self._process
        await self._process.spend(self._timeout_s)
        while await self._ask("is_storing"):
            await self._process.spend(self._timeout_s)
        cause = f"it neither called the model nor ended in {self._timeout_s:g} s (env.timeout_s)"
        if not self._has_called:
            cause += ", which includes its start"
        self._stop(Outcome(failure=cause, timed_out=True))

    def _stop(self, outcome: Outcome) -> None:
        assert self._process
        self._stopped_by = self._stopped_by or outcome
        self._process.stop()

    async def _ask(self, method: str, *args: Any) -> Any:
        assert self._endpoint
        return await self._endpoint.call(endpoint_calls.call, [method, self._key, *args])
