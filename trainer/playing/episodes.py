"""One episode with tools or an environment, from `reset` to `close`."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from rlvlm.chat.calls import ToolCall, read_calls, without_calls
from rlvlm.chat.conversation import ToolResult, as_parts, plain, policy_message
from rlvlm.chat.observations import Encoded
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import env_name
from rlvlm.env.runner import EnvRunner
from rlvlm.env.stored_images import StoredObservation, images_in
from rlvlm.episode import Episode, Record, Segment
from rlvlm.errors import BadRow
from rlvlm.rewards.results import Failure
from rlvlm.seeds import derive_seed
from rlvlm.settings import Sampling, Settings
from rlvlm.trainer.playing.openings import GroupPrompts
from rlvlm.workers.data.engine import DataEngine
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.engine import EpisodeKey, Request
from rlvlm.workers.user_code.client import CallEnv


class _EpisodeFailed(Exception):
    """The episode can't be finished."""


class EpisodePlayer:
    """It waits in turn for the rollout, for the environment's process, and for a data worker."""

    def __init__(
        self,
        settings: Settings,
        roles: Roles,
        prompts: GroupPrompts,
        sampling: Sampling,
        for_training: bool,
        index: int,
    ) -> None:
        """`index` is the episode's place in its group."""
        assert roles.env
        self.settings, self.roles, self.env, self.prompts = settings, roles, roles.env, prompts
        self.sampling, self.for_training, self.index = sampling, for_training, index
        self.group, self.spec = prompts.group, prompts.spec
        self.row: Row = self.group.full_row
        catalogue = self.env.environments.catalogue
        self.env_name = env_name(catalogue, self.row.columns)
        self.env_spec = catalogue[self.env_name]
        self.record = Record()
        self.episode = Episode([], record=self.record)
        #: The number of its prompt in its group, once it has one.
        self.prompt_number: int | None = None
        #: What the chat template has written at the start of the policy's next turn.
        self._turn_prefix: str = self.group.columns.get("completion_prefix", "")
        self._images_shown = 0
        #: Set by `_lease_and_reset`, while that holds a process.
        self._call_leased_process: CallEnv

    async def play(self) -> Episode:
        try:
            if self.env_spec.stateful:
                async with self._lease_and_reset() as reset_observation:
                    await self._take_turns(await self._prompt_with(reset_observation))
                    wants_copy = self.env.environments.keeps_copies
                    reward, copy = await self._call_in_env(
                        "get_reward", EnvRunner.get_reward, wants_copy
                    )
                    self._add_reward(reward)
                    self.record.environment = copy
            else:  # Each tool call borrows a process from the pool, and gives it back.
                await self._take_turns(await self._prompt_with([]))
        except _EpisodeFailed as failure:
            self.record.failure = str(failure)
            segments = self.episode.segments
            if segments and not segments[-1].sampled:
                segments.pop()  # A failed episode is still trained on, and must end in a turn.
        return self.episode

    async def _prompt_with(self, reset_observation: StoredObservation) -> Segment:
        """The row's prompt, with what `reset` gave."""
        parts = (part for turn in self.row.messages for part in turn["content"])
        if not reset_observation and all(part.get("text") == "" for part in parts):
            cause = "it gave nothing, and the row has no prompt (data.columns.prompt)"
            raise _EpisodeFailed(f"reset: {cause}")
        self._images_shown = len(images_in(reset_observation))
        if self._images_shown > (most := self.settings.env.max_images):
            raise _EpisodeFailed(f"reset: it gave over env.max_images={most} images")
        prompt_number, encoded = await self.prompts.prompt_for(reset_observation)
        if isinstance(encoded, BadRow):
            raise _EpisodeFailed(f"reset: with what it gave, {encoded}")
        self.prompt_number, self.record.opening = prompt_number, as_parts(reset_observation)
        self.record.thumbnails += encoded.thumbnails
        return encoded.segment

    async def _take_turns(self, prompt: Segment) -> None:
        assert self.sampling.max_tokens and self.prompt_number is not None
        key = EpisodeKey(self.prompts.group_number, self.prompt_number, self.index)
        tokens_left = self.settings.episode_tokens(self.sampling.max_tokens)
        tokens_left = min(tokens_left, self.spec.context_length - len(prompt.ids))
        try:
            for turn_number in range(1, self.settings.env.max_turns + 1):
                is_last = turn_number == self.settings.env.max_turns
                turn = await self._sample_turn(prompt, key, turn_number, tokens_left)
                tokens_left -= len(turn.id_array)
                results = await self._act_on(turn, is_last)
                if results is None or is_last:
                    return
                # One token is kept for the policy, so that no episode ends in an observation.
                observation = await self._encode(results, int(turn.id_array[-1]), tokens_left - 1)
                if observation is None:
                    self.episode.truncated = True
                    return
                self._append(observation, results)
                tokens_left -= len(observation.segment.ids)
        finally:
            self.roles.rollout.end_episode(key)

    async def _sample_turn(
        self, prompt: Segment, key: EpisodeKey, turn_number: int, tokens_left: int
    ) -> Episode:
        """Adds the policy's next turn to the episode, and gives it as an episode of its own."""
        assert self.sampling.max_tokens
        routes = self.episode.routes
        request = Request(
            prompt,
            replace(self.sampling, n=1, max_tokens=min(self.sampling.max_tokens, tokens_left)),
            derive_seed(self.group.seed, self.index, turn_number),
            self.row.index,
            earlier=[*self.episode.segments],
            episode=key,
            for_training=self.for_training,
            # Earlier tokens keep the routes that their own turn gave them.
            routes_from=routes[-1].end if routes else 0,
            replica=key.group,  # Its cache holds what the group's turns share.
        )
        (turn,) = await self.roles.rollout.sample(request)
        if turn.env_failure:
            raise _EpisodeFailed(turn.env_failure)
        self.episode.segments += turn.segments
        self.episode.routes += turn.routes
        self.episode.truncated = turn.truncated
        return turn

    async def _act_on(self, turn: Episode, is_last: bool) -> list[ToolResult] | None:
        """Runs the turn's tool calls, and then `step`. None means that the episode is over."""
        calls = self._read_calls(turn)
        self.record.messages.append(policy_message(turn.text, calls))
        if is_last and not self.env_spec.stateful:  # Nobody would see the results.
            return None
        results = [await self._call_tool(call, index) for index, call in enumerate(calls)]
        if not self.env_spec.has_step:
            return results or None
        stepped = await self._call_in_env("step", EnvRunner.step, turn.text)
        observation, reward, done, is_error = stepped
        if is_error:
            self.record.errors += 1
        self.prompts.images_to_delete += images_in(observation)
        self._add_reward(reward)
        if observation or not results:
            results.append(ToolResult(observation))
        return None if done else results

    def _read_calls(self, turn: Episode) -> list[ToolCall]:
        """Returns the tool calls, and records the text without them for the built-in rewards."""
        self.record.last_turn, self.record.last_turn_prefix = turn.text, self._turn_prefix
        if not self.env_spec.tools:
            return []
        # `turn.text` leaves out the end token, which may be what closes a call.
        end_ids = [token for token in turn.id_array[-1:].tolist() if token in self.spec.end_ids]
        tokenizer = self.spec.tokenizer
        turn_to_parse = (
            turn.text,
            self._turn_prefix,
            self.env_spec.tools,
            tokenizer,
            tokenizer.decode(end_ids),
        )
        self.record.last_turn = without_calls(*turn_to_parse)
        return [] if turn.truncated else read_calls(*turn_to_parse)

    async def _call_tool(self, call: ToolCall, index: int) -> ToolResult:
        observation: StoredObservation
        method_and_args = EnvRunner.call_tool, call.name, call.arguments
        if call.error:
            observation, is_error = [call.error], True
        elif self.env_spec.stateful:
            observation, is_error = await self._call_in_env(call.name, *method_and_args)
        else:
            async with self._lease_and_reset(seed_parts=(self.episode.turns, index)):
                observation, is_error = await self._call_in_env(call.name, *method_and_args)
        self.prompts.images_to_delete += images_in(observation)
        if is_error:
            self.record.errors += 1
        return ToolResult(observation, call.name or "error")

    async def _encode(
        self, results: list[ToolResult], last_id: int, max_tokens: int
    ) -> Encoded | None:
        """The results as the model sees them. None if they pass a limit on tokens or images.

        A tool's image that the processor refuses is replaced by an error message.
        """
        if (
            max_tokens < 1
            or self._images_shown + _count_images(results) > self.settings.env.max_images
        ):
            return None
        data = self.roles.data
        row = replace(self.row, images=[], videos=[])  # Only its template options are needed.
        node = self.prompts.node if _count_images(results) else None
        encoded = await data.encode(node, DataEngine.observation, row, results, last_id, max_tokens)
        if isinstance(encoded, BadRow) and "image" in self.spec.adapter.modalities():
            # The model chose the call, such as a crop too thin for its processor, and can mend it.
            for result in (result for result in results if result.tool is not None):
                asked = data.send(
                    data.worker_on(node),
                    DataEngine.encoding_error,
                    row,
                    result,
                    last_id,
                    max_tokens,
                )
                if error := await asked.result():
                    result.observation = [f"Error: the result can't be shown: {error!s:.200}"]
                    self.record.errors += 1
            encoded = await data.encode(
                node, DataEngine.observation, row, results, last_id, max_tokens
            )
        if isinstance(encoded, BadRow):
            raise _EpisodeFailed(f"an observation can't be shown to the model: {encoded}")
        return encoded

    def _append(self, observation: Encoded, results: list[ToolResult]) -> None:
        self.episode.segments.append(observation.segment)
        self._turn_prefix = observation.prefix
        self._images_shown += _count_images(results)
        self.record.thumbnails += observation.thumbnails
        for result in results:
            self.record.messages.append(plain(result.message(as_parts(result.observation))))

    @asynccontextmanager
    async def _lease_and_reset(
        self, seed_parts: tuple[int, ...] = ()
    ) -> AsyncIterator[StoredObservation]:
        """Holds a seeded process, and gives what `reset` gave there. Then it calls `close`.

        With tools alone, `EnvRunner.reset` only seeds the process, and binds the tools and the row.
        If this is cancelled, the process is stopped, and closes its environment as it ends.
        """
        seed = derive_seed(self.group.seed, "env", self.index, *seed_parts)
        async with self.env.lease_process(self.prompts.group_number) as call_env:
            self._call_leased_process = call_env
            try:
                reset_observation = await self._call_in_env(
                    "reset", EnvRunner.reset, self.env_name, self.row, seed, self.group.seed
                )
                self.prompts.images_to_delete += images_in(reset_observation)
                yield reset_observation
            except _EpisodeFailed:
                await self._close()
                raise
            await self._close()

    async def _close(self) -> None:
        """The episode is whole by now, so it keeps its score if this fails."""
        if self.env_spec.stateful:
            try:
                await self._call_in_env("close", EnvRunner.close)
            except _EpisodeFailed as failure:
                self.record.close_failure = str(failure)

    async def _call_in_env(self, label: str, method: Callable[..., Any], *args: Any) -> Any:
        """Calls the method in the episode's process. `label` names it if it fails."""
        reply = await self._call_leased_process(method, *args)
        if not isinstance(reply, Failure):
            return reply
        if reply.timed_out:
            self.record.timeouts += 1
        else:
            self.record.errors += 1
        raise _EpisodeFailed(f"{label}: {reply.cause}")

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.record.reward = (self.record.reward or 0.0) + reward


def _count_images(results: list[ToolResult]) -> int:
    return sum(len(images_in(result.observation)) for result in results)
