"""One episode, from `reset` to `close`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from rlvlm.chat.calls import ToolCall, read_calls, without_calls
from rlvlm.chat.conversation import ToolResult, as_parts, plain, policy_message
from rlvlm.chat.observations import Encoded, ObservationEncoder
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import kind_name
from rlvlm.env.observations import Observation
from rlvlm.env.runner import EnvRunner
from rlvlm.episode import Episode, Group, Record, Segment
from rlvlm.errors import BadRow
from rlvlm.rewards.scores import Failure
from rlvlm.seeds import derive_seed
from rlvlm.settings import Sampling
from rlvlm.workers.env.player import Player
from rlvlm.workers.env.pool import EnvProcess
from rlvlm.workers.env.tasks import until
from rlvlm.workers.rollout.engine import Request

#: For what `reset` gave: the number of that prompt in its group, and the prompt.
Opener = Callable[[Observation], Awaitable[tuple[int, Encoded | BadRow]]]


class _Failed(Exception):
    """The episode can't be finished."""


@dataclass
class EpisodePlay:
    player: Player
    group: Group
    sampling: Sampling
    #: Of its group among all, and of itself in its group.
    group_number: int
    number: int
    wants_routes: bool

    def __post_init__(self) -> None:
        self.row: Row = self.group.source
        self.env, self.settings = self.player.env, self.player.settings.env
        self.kind_name = kind_name(self.env.catalogue, self.row.columns)
        self.kind, self.record = self.env.catalogue[self.kind_name], Record()
        self.episode = Episode([], record=self.record)
        #: The number of its prompt in its group, once it has one.
        self.prompt_number: int | None = None
        self._process: EnvProcess | None = None
        self._prefix, self._images = self.group.columns.get("completion_prefix", ""), 0

    async def play(self, opener: Opener) -> None:
        try:
            if self.kind.stateful:
                async with self._session() as opening:
                    await self._turns(await self._open(opener, opening))
                    keep = self.env.keeps_copies
                    reward, self.record.environment = await self._ask(
                        "get_reward", EnvRunner.finish, keep
                    )
                    self._add(reward)
            else:
                await self._turns(await self._open(opener, []))
        except _Failed as failure:
            self.record.failure = str(failure)
            self._drop_unanswered()

    def _drop_unanswered(self) -> None:
        """A failed episode is trained on too, so it must end in a turn of the policy."""
        segments = self.episode.segments
        if segments and not segments[-1].sampled:
            segments.pop()

    async def _open(self, opener: Opener, opening: Observation) -> Segment:
        parts = (part for turn in self.row.messages for part in turn["content"])
        if not opening and all(part.get("text") == "" for part in parts):
            raise _Failed("reset: it gave nothing, and the row has no prompt (data.columns.prompt)")
        if not self._has_room_for(opening):
            raise _Failed(f"reset: it gave over env.max_images={self.settings.max_images} images")
        number, encoded = await opener(opening)
        if isinstance(encoded, BadRow):
            raise _Failed(f"reset: with what it gave, {encoded}")
        self.prompt_number, self.record.opening = number, as_parts(opening)
        self.record.thumbnails += encoded.thumbnails
        return encoded.segment

    async def _turns(self, prompt: Segment) -> None:
        player, segments, per_turn = self.player, self.episode.segments, self.sampling.max_tokens
        assert per_turn and self.prompt_number is not None
        room = player.settings.episode_tokens(per_turn)
        room = min(room, self.env.spec.context_length - len(prompt.ids))
        lineage = self.group_number, self.prompt_number, self.number
        for turn in range(1, self.settings.max_turns + 1):
            sampling = replace(self.sampling, n=1, max_tokens=min(per_turn, room))
            seed = derive_seed(self.group.seed, self.number, turn)
            request = Request(prompt, sampling, seed, self.row.index, [*segments], lineage)
            if self.wants_routes:  # Earlier tokens keep the routes that their own turn gave them.
                request.routes_from = max((own.end for own in self.episode.routes), default=0)
            sampled = await player.sample(request)
            if sampled.failure:
                raise _Failed(sampled.failure)
            segments += sampled.segments
            self.episode.routes += sampled.routes
            room, self.episode.truncated = room - len(sampled.ids), sampled.truncated
            said = await self._act(sampled, last=turn == self.settings.max_turns)
            if said is None or turn == self.settings.max_turns:
                return
            # One id is kept for the policy, so that no episode ends in an observation.
            if not (encoded := await self._encode(said, int(sampled.ids[-1]), room - 1)):
                self.episode.truncated = True
                return
            segments.append(encoded.segment)
            room, self._prefix = room - len(encoded.segment.ids), encoded.prefix
            self.record.messages += [plain(own.message(as_parts(own.observation))) for own in said]
            self.record.thumbnails += encoded.thumbnails

    async def _act(self, turn: Episode, last: bool) -> list[ToolResult] | None:
        """What answers the turn, or None if the episode is over."""
        calls: list[ToolCall] = []
        self.record.last_turn, self.record.last_turn_prefix = turn.text, self._prefix
        if self.kind.tools:
            tokenizer = self.env.spec.tokenizer
            # A turn that `rollout.stop` ended has all its tokens in its text.
            end = tokenizer.decode(
                [i for i in turn.ids[-1:].tolist() if i in self.env.spec.end_ids]
            )
            given = turn.text, self._prefix, self.kind.tools, tokenizer, end
            self.record.last_turn = without_calls(*given)
            if not turn.truncated:
                calls = read_calls(*given)
        self.record.messages.append(policy_message(turn.text, calls))
        if last and not self.kind.stateful:  # Nobody would see the results.
            return None
        said = [await self._call(call, index) for index, call in enumerate(calls)]
        if not self.kind.steps:
            return said or None
        observation, reward, done = await self._ask("step", EnvRunner.step, turn.text)
        self._add(reward)
        return None if done else said + [ToolResult(observation)] * bool(observation or not said)

    async def _call(self, call: ToolCall, index: int) -> ToolResult:
        given = call.name, EnvRunner.call, call.name, call.arguments
        if call.error:
            result, failed = [call.error], True
        elif self.kind.stateful:
            result, failed = await self._ask(*given)
        else:
            async with self._session(self.episode.turns, index):
                result, failed = await self._ask(*given)
        self.record.errors += failed
        return ToolResult([*result], call.name or "error")

    async def _encode(self, said: list[ToolResult], last_id: int, room: int) -> Encoded | None:
        if room < 1 or not self._has_room_for([i for own in said for i in own.observation]):
            return None
        row = replace(self.row, images=[], videos=[])  # Only its template options are needed.

        async def encode(results: list[ToolResult]) -> Encoded | BadRow | None:
            following = ObservationEncoder.following
            return await self.player.encode(following, row, results, last_id, room)

        encoded = await encode(said)
        if isinstance(encoded, BadRow) and "image" in self.env.spec.adapter.modalities():
            # The model chose the call, such as a crop too thin for its processor, and can mend it.
            for result in (own for own in said if own.tool is not None):
                if isinstance(refusal := await encode([result]), BadRow):
                    self._images -= sum(not isinstance(item, str) for item in result.observation)
                    result.observation = [f"Error: the result can't be shown: {refusal!s:.200}"]
                    self.record.errors += 1
            encoded = await encode(said)
        if isinstance(encoded, BadRow):
            raise _Failed(f"an observation can't be shown to the model: {encoded}")
        return encoded

    @asynccontextmanager
    async def _session(self, *occasion: int) -> AsyncIterator[Observation]:
        """Holds a process, and gives what `reset` gave. `close` is called however it ends."""
        give_back = await self.player.slots.take()
        process = self._process = self.env.borrow()
        try:
            try:
                seed = derive_seed(self.group.seed, "env", self.number, *occasion)
                yield await self._ask("reset", EnvRunner.begin, self.kind_name, self.row, seed)
            except _Failed:
                await self._close(process)
                raise
            await self._close(process)
        except (GeneratorExit, KeyboardInterrupt):
            process.stop()
            raise
        finally:
            self.env.give_back(process)
            give_back()

    async def _close(self, process: EnvProcess) -> None:
        """The episode is whole by now, so it keeps its score if this fails."""
        if process.alive and self.kind.stateful:
            try:
                await self._ask("close", EnvRunner.close)
            except _Failed as failure:
                self.record.close_failure = str(failure)

    async def _ask(self, place: str, method: Callable[..., Any], *args: Any) -> Any:
        assert self._process
        reply = await until(self.env.submit(self._process, method, *args))
        if isinstance(reply, Failure):
            self.record.timeouts += reply.timed_out
            self.record.errors += not reply.timed_out
            raise _Failed(f"{place}: {reply.cause}")
        return reply

    def _has_room_for(self, items: Observation) -> bool:
        self._images += sum(not isinstance(item, str) for item in items)
        return self._images <= self.settings.max_images

    def _add(self, reward: float | None) -> None:
        if reward is not None:
            self.record.reward = (self.record.reward or 0.0) + reward
