"""One episode with tools or an environment, from `reset` to `close`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rlvlm.chat.calls import ToolCall, read_calls, without_calls
from rlvlm.chat.conversation import Message, ToolResult, as_parts, plain, policy_message
from rlvlm.chat.reasoning import unclosed
from rlvlm.env.catalogue import env_name
from rlvlm.env.runner import EnvRunner
from rlvlm.env.stored_images import StoredObservation, images_in
from rlvlm.episode import Episode, Record, Segment, shared_segments
from rlvlm.errors import BadRow
from rlvlm.rewards.results import Failure
from rlvlm.seeds import derive_seed
from rlvlm.settings import Sampling, Settings
from rlvlm.trainer.playing.contexts import Context, Conversation
from rlvlm.trainer.playing.counts import PlayCounts
from rlvlm.trainer.playing.encodings import GroupEncodings, content_digest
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
        encodings: GroupEncodings,
        sampling: Sampling,
        for_training: bool,
        counts: PlayCounts,
        index: int,
    ) -> None:
        """`index` is the episode's place in its group."""
        assert roles.env
        self.settings, self.roles, self.env, self.encodings = settings, roles, roles.env, encodings
        self.sampling, self.for_training, self.index = sampling, for_training, index
        self.counts = counts
        self.group, self.spec, self.row = encodings.group, encodings.spec, encodings.row
        catalogue = self.env.environments.catalogue
        self.env_name = env_name(catalogue, self.row.columns)
        self.env_spec = catalogue[self.env_name]
        self.record = Record()
        self.episode = Episode([], record=self.record)
        choose = partial(self._call_in_env, "context", EnvRunner.context)
        self._conversation = Conversation(
            encodings, settings, choose if self.env_spec.has_context else None
        )
        #: What the next turn sees if it forgets nothing: the last context, turn and observation.
        self._unchanged_context: list[Segment] = []
        #: Set by `_lease_and_reset`, while that holds a process.
        self._call_leased_process: CallEnv

    async def play(self) -> Episode:
        try:
            if self.env_spec.stateful:
                async with self._lease_and_reset() as reset_observation:
                    await self._take_turns(await self._begin(reset_observation))
                    wants_copy = self.env.environments.keeps_copies
                    reward, copy = await self._call_in_env(
                        "get_reward", EnvRunner.get_reward, wants_copy
                    )
                    self._add_reward(reward)
                    self.record.environment = copy
            else:  # Each tool call borrows a process from the pool, and gives it back.
                await self._take_turns(await self._begin([]))
        except _EpisodeFailed as failure:
            self.record.failure = str(failure)
            segments = self.episode.segments
            if segments and not segments[-1].sampled:
                segments.pop()  # A failed episode is still trained on, and must end in a turn.
        return self.episode

    async def _begin(self, opening: StoredObservation) -> Context:
        """The first turn's context: the row's prompt, with what `reset` gave."""
        assert self.sampling.max_tokens
        parts = (part for turn in self.row.messages for part in turn["content"])
        if not opening and all(part.get("text") == "" for part in parts):
            cause = "it gave nothing, and the row has no prompt (data.columns.prompt)"
            raise _EpisodeFailed(f"reset: {cause}")
        if len(images_in(opening)) > (most := self.settings.env.max_images):
            raise _EpisodeFailed(f"reset: it gave over env.max_images={most} images")
        tokens = self.settings.episode_tokens(self.sampling.max_tokens)
        with _failing_as("reset: with what it gave,"):
            prompt = await self._conversation.begin(opening, tokens)
        self.episode.prompt, self._unchanged_context = prompt.segment, [prompt.segment]
        self.record.opening = as_parts(opening)
        self.record.add_images(prompt.thumbnails, prompt.segment)
        self.record.observed.append(content_digest(opening))
        with _failing_as("context: the model can't be shown it, since"):
            if context := await self._conversation.first_context():
                return context
        raise _EpisodeFailed("context: the first turn's is over env.max_tokens or env.max_images")

    async def _take_turns(self, first: Context) -> None:
        key, context = EpisodeKey(self.encodings.group_number, self.index), first
        try:
            for turn_number in range(1, self.settings.env.max_turns + 1):
                is_last = turn_number == self.settings.env.max_turns
                turn = await self._sample_turn(context, key, turn_number)
                results = await self._act_on(turn, context.prefix, is_last)
                if results is None or is_last:
                    return
                if (following := await self._observe(results, turn.ids[-1])) is None:
                    self.episode.truncated = True
                    return
                context = following
        finally:
            self.roles.rollout.end_episode(key)

    async def _sample_turn(self, context: Context, key: EpisodeKey, turn_number: int) -> Episode:
        """Adds the policy's next turn to the episode, and gives it as an episode of its own."""
        assert self.sampling.max_tokens
        max_tokens = min(self.sampling.max_tokens, self._conversation.most_tokens - context.tokens)
        prompt, *earlier = context.segments
        request = Request(
            prompt,
            replace(self.sampling, n=1, max_tokens=max_tokens),
            derive_seed(self.group.seed, self.index, turn_number),
            self.row.index,
            earlier=earlier,
            episode=key,
            for_training=self.for_training,
            routes_from=context.routed_tokens(self._unchanged_context, self.episode.routes),
            replica=key.group,  # Its caches hold what the group's turns share.
        )
        (turn,) = await self.roles.rollout.sample(request)
        if turn.env_failure:
            raise _EpisodeFailed(turn.env_failure)
        self.counts.add_turn(context.segments, turn.segments[0])
        kept = shared_segments(context.segments, self._unchanged_context)
        if kept < max(len(context.segments), len(self._unchanged_context)):
            self.episode.contexts[len(self.episode.segments)] = context.segments
        self._unchanged_context = context.segments + turn.segments
        self.episode.segments += turn.segments
        self.episode.routes += turn.routes
        self.episode.truncated = turn.truncated
        return turn

    async def _act_on(self, turn: Episode, prefix: str, is_last: bool) -> list[ToolResult] | None:
        """Runs the turn's tool calls, and then `step`. None means that the episode is over."""
        calls = self._read_calls(turn, prefix)
        self.record.messages.append(policy_message(turn.text, calls))
        # For `context`, a reply has its whole reasoning, and its calls apart from its text.
        content = [prefix + self.record.last_turn]
        self._conversation.add_reply(
            turn.segments[0], self.record.messages[-1] | {"content": content}
        )
        if is_last and not self.env_spec.stateful:  # Nobody would see the results.
            return None
        results = [await self._call_tool(call, index) for index, call in enumerate(calls)]
        if not self.env_spec.has_step:
            return results or None
        # Reasoning that the template opened and that never ends must not look like an answer.
        text = (
            prefix + turn.text if unclosed(prefix) and unclosed(prefix + turn.text) else turn.text
        )
        stepped = await self._call_in_env("step", EnvRunner.step, text)
        observation, reward, done, is_error = stepped
        if is_error:
            self.record.errors += 1
        self.encodings.images_to_delete += images_in(observation)
        self._add_reward(reward)
        self.record.step_rewards.append(reward or 0.0)
        if observation or not results:
            results.append(ToolResult(observation))
        return None if done else results

    def _read_calls(self, turn: Episode, prefix: str) -> list[ToolCall]:
        """Returns the tool calls, and records the text without them for the built-in rewards."""
        self.record.last_turn, self.record.last_turn_prefix = turn.text, prefix
        if not self.env_spec.tools:
            return []
        end = self.spec.end_text(turn.ids)
        turn_to_parse = turn.text, prefix, self.env_spec.tools, self.spec.tokenizer, end
        self.record.last_turn = without_calls(*turn_to_parse)
        return [] if turn.truncated else read_calls(*turn_to_parse)

    async def _call_tool(self, call: ToolCall, index: int) -> ToolResult:
        observation: StoredObservation
        method_and_args = EnvRunner.call_tool, call.name, call.arguments
        raised: Failure | None = None
        if call.error:
            observation = [call.error]
        elif self.env_spec.stateful:
            observation, raised = await self._call_in_env(call.name, *method_and_args)
        else:
            async with self._lease_and_reset(seed_parts=(self.episode.turns, index)):
                observation, raised = await self._call_in_env(call.name, *method_and_args)
        self.encodings.images_to_delete += images_in(observation)
        if raised:
            self.record.tool_errors.append(self._described(call.name, raised))
        if raised or call.error:
            self.record.errors += 1
        return ToolResult(observation, call.name or "error")

    async def _observe(self, results: list[ToolResult], last_id: int) -> Context | None:
        """Adds the results, and gives the next turn's context, unless that would pass a limit."""
        encoded = await self._conversation.encode(_as_messages(results))
        if isinstance(encoded, BadRow) and "image" in self.spec.adapter.modalities():
            # The model chose the call, such as a crop too thin for its processor, and can mend it.
            tokens = self._conversation.most_tokens
            for result in (result for result in results if result.tool is not None):
                if error := await self.encodings.encoding_error(result, last_id, tokens):
                    result.observation = [f"Error: the result can't be shown: {error!s:.200}"]
                    self.record.errors += 1
            encoded = await self._conversation.encode(_as_messages(results))
        if isinstance(encoded, BadRow):
            raise _EpisodeFailed(f"an observation can't be shown to the model: {encoded}")
        if encoded is None:
            return None
        with _failing_as("context: the model can't be shown it, since"):
            context = await self._conversation.next_context(_as_messages(results), encoded)
        if context:
            self.episode.segments.append(encoded.segment)
            self._unchanged_context.append(encoded.segment)
            self.record.add_images(encoded.thumbnails, encoded.segment)
            self.record.observed.append(content_digest([i for r in results for i in r.observation]))
            self.record.messages += [plain(r.message(as_parts(r.observation))) for r in results]
        return context

    @asynccontextmanager
    async def _lease_and_reset(
        self, seed_parts: tuple[int, ...] = ()
    ) -> AsyncIterator[StoredObservation]:
        """Holds a seeded process, and gives what `reset` gave there. Then it calls `close`.

        With tools alone, `EnvRunner.reset` only seeds the process, and binds the tools and the row.
        If this is cancelled, the process is stopped, and closes its environment as it ends.
        """
        seed = derive_seed(self.group.seed, "env", self.index, *seed_parts)
        async with self.env.lease_process(self.encodings.group_number) as call_env:
            self._call_leased_process = call_env
            try:
                reset_observation = await self._call_in_env(
                    "reset", EnvRunner.reset, self.env_name, self.row, seed, self.group.seed
                )
                self.encodings.images_to_delete += images_in(reset_observation)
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
        raise _EpisodeFailed(self._described(label, reply))

    def _described(self, label: str, failure: Failure) -> str:
        """Also keeps its traceback, under that text."""
        text = f"{label}: {failure.cause}"
        self.record.tracebacks[text] = failure.traceback
        return text

    def _add_reward(self, reward: float | None) -> None:
        if reward is not None:
            self.record.reward = (self.record.reward or 0.0) + reward


@contextmanager
def _failing_as(start: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise _EpisodeFailed(f"{start} {error}") from None


def _as_messages(results: list[ToolResult]) -> list[Message]:
    return [result.message(result.observation) for result in results]
