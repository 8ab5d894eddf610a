"""A served judge, as the driver sees it. The reward processes talk to its server directly."""

from typing import Any

from rlvlm.errors import UserError
from rlvlm.rewards.extras import Server
from rlvlm.workers.judge.engine import JudgeEngine
from rlvlm.workers.runtime.client import Call, WorkerLost
from rlvlm.workers.runtime.network import resolved
from rlvlm.workers.runtime.supervisor import RoleClient

ENGINE = "rlvlm.workers.judge.engine:JudgeEngine"


class JudgeClient(RoleClient[JudgeEngine]):
    async def load(self) -> list[Call[Any]]:
        process = await self.each(lambda worker: worker.where.remote())[0].result()
        given = self.role.engine, self.role.setup, resolved(process.address)
        return self.each(lambda worker: worker.start.remote(ENGINE, *given))

    async def loaded(self) -> list[str]:
        if not (await self.call(JudgeEngine.address))[0]:
            key = f"reward.kwargs.{self.name}"
            raise UserError(
                f"{key}.path={self.role.setup.judge.path} can't be served by {self.role.engine}. "
                f"Look at {key}.engine_kwargs.{self._evidence()}"
            )
        return []

    async def address(self) -> Server:
        """A server that has ended is replaced first."""

        async def running() -> Server:
            if server := (await self.call(JudgeEngine.address))[0]:
                return server
            raise WorkerLost(self.name, f"The server of {self.label(0)} ended.{self._evidence()}")

        return await self.run(running)

    def _evidence(self) -> str:
        log = self.log(0)
        return (
            "".join(f"\n{line}" for line in [*log.errors()[-3:], f"Its log: {log.path}"])
            if log
            else ""
        )
