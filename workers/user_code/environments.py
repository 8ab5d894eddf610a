"""A run's tools and environments: what they offer, and the processes in which they run."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlvlm.env.catalogue import DEFAULT_ENV, Catalogue, EnvSpec
from rlvlm.env.loading import FromPython, list_code
from rlvlm.env.runner import EnvRunner
from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources, digest, read_sources, with_neighbours
from rlvlm.rewards.results import Failure
from rlvlm.settings import Settings
from rlvlm.workers.user_code import env_calls
from rlvlm.workers.user_code.agents import AgentHost
from rlvlm.workers.user_code.env_setup import EnvSetup
from rlvlm.workers.user_code.inline import pool_class
from rlvlm.workers.user_code.loading import LoadsInBackground
from rlvlm.workers.user_code.pool import LOAD_TIMEOUT_S
from rlvlm.workers.user_code.process import ProcessFailed, UserProcess
from rlvlm.workers.user_code.surroundings import Surroundings

#: The most idle tool processes that are kept, with whatever a tool has cached in them.
IDLE_TOOL_PROCESSES = 8
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


class EnvHost:
    """Runs environments on the node where it is made: in the driver, or as a Ray actor.

    A process is leased under a number that the caller chooses, from its first call to `release`.
    """

    def __init__(self, setup: EnvSetup) -> None:
        self._settings = env = setup.env
        load = partial(env_calls.load, setup.code, setup.data)
        most_idle = env.concurrency if env.reuse_processes else IDLE_TOOL_PROCESSES
        self.pool = pool_class(setup.in_this_process)(
            "env.tools and env.factory", setup.surroundings, load, most_idle, forks=True
        )
        self._leases: dict[int, asyncio.Task[UserProcess]] = {}

    async def load(self) -> None:
        """Imports the user's code now, so that a library that this node lacks shows early."""
        (await self.pool.take()).stop()

    async def run_method(self, lease: int, method: Callable[..., Any], args: tuple) -> Any:
        """The result of one of `EnvRunner`'s methods, or a Failure."""
        if lease not in self._leases:
            self._leases[lease] = asyncio.create_task(self.pool.take())
        process = await asyncio.shield(self._leases[lease])
        if method is EnvRunner.close and not process.is_alive:
            return None  # It was stopped, which closes its environment, or it died.
        try:
            arguments = method, args, self.pool.folder
            return await process.call(env_calls.run, arguments, self._settings.timeout_s)
        except ProcessFailed as failed:
            cause = f"{failed} (env.timeout_s)" if failed.timed_out else str(failed)
            return Failure(cause, failed.timed_out)
        finally:
            sys.stdout.write(self.pool.take_printed())

    def release(self, lease: int, has_ended_well: bool) -> None:
        """A process whose episode or tool call has not ended well is stopped."""
        # By default an environment's process is discarded, so that no episode sees the globals of
        # another. A process that runs only tools is reused.
        reuse = has_ended_well and (self._settings.reuse_processes or not self._settings.factory)

        def give_back(process_task: asyncio.Task[UserProcess]) -> None:
            if not process_task.cancelled() and not process_task.exception():
                self.pool.give_back(process_task.result(), reuse)

        if process_task := self._leases.pop(lease, None):
            if process_task.done():
                give_back(process_task)
            else:
                process_task.add_done_callback(give_back)

    async def close(self) -> None:
        """Returns once every environment has been closed, or killed."""
        sys.stdout.write(await self.pool.close())


def new_host(setup: EnvSetup) -> EnvHost | AgentHost:
    return AgentHost(setup) if setup.env.has_agent else EnvHost(setup)


class Environments(LoadsInBackground):
    def __init__(
        self, settings: Settings, given: FromPython, in_this_process: bool = False
    ) -> None:
        """The user's code is loaded on the driver's node first."""
        self.settings = settings.env
        #: Whether a reward function reads the finished environments.
        self.keeps_copies = False
        code, sources = list_code(settings.env, given), Sources()
        for module in code.modules:
            sources |= with_neighbours(read_sources(module))
        self.setup = EnvSetup(
            code, Surroundings(sources), settings.env, settings.data, in_this_process
        )
        self.local_host = new_host(self.setup)
        self._start_loading()

    async def _load(self) -> None:
        self.catalogue = await self._describe()
        code, loaded_sources = self.setup.code, self.local_host.pool.loaded
        self.setup.surroundings.sources |= loaded_sources
        loaded_sources = loaded_sources | _scripts_in(
            [*code.command, *" ".join(code.servers).split()]
        )
        #: Of the user's source, if it is in files.
        self.digest = digest(loaded_sources) if loaded_sources else None

    async def _close(self) -> None:
        await self.local_host.close()

    async def _describe(self) -> Catalogue:
        if self.settings.has_agent:
            await self.local_host.load()
            return {DEFAULT_ENV: EnvSpec(stateful=True, gives_reward=True, is_agent=True)}
        pool = self.local_host.pool
        try:
            process = await pool.take()
        except UserError as error:
            raise UserError(f"{error}\n{pool.take_printed()[-1000:]}".strip()) from None
        try:
            arguments = EnvRunner.describe, (), pool.folder
            result = await process.call(env_calls.run, arguments, LOAD_TIMEOUT_S)
        except ProcessFailed as failed:
            result = Failure(f"{failed}\n{pool.take_printed()[-1000:]}".strip())
        finally:
            process.stop()
        if isinstance(result, Failure):
            raise env_calls.loading_error(result)
        return result


def _scripts_in(command: list[str]) -> Sources:
    """So that a resumed run can name a change to them."""
    named = (word for word in command if word.endswith(_SCRIPTS))
    return {name: Path(name).read_bytes() for name in named if files.exists(Path(name))}
