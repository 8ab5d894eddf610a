"""One episode of a user's own agent: the agent runs on a host, and this answers its calls."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rlvlm.agents.calls import (
    CONTEXT_TOO_LONG,
    TOO_MANY_CALLS,
    ChatCall,
    Outcome,
    Refusal,
    Reply,
    Traffic,
)
from rlvlm.agents.replies import before_stop, read_reply
from rlvlm.env.stored_images import images_in
from rlvlm.episode import Episode, Record
from rlvlm.errors import TrainingError
from rlvlm.seeds import derive_seed
from rlvlm.settings import Sampling, Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.playing.agent_episodes import Answered, episode_of
from rlvlm.trainer.playing.agent_notes import AgentNotes
from rlvlm.trainer.playing.counts import PlayCounts
from rlvlm.trainer.playing.encodings import GroupEncodings
from rlvlm.trainer.playing.histories import History, Turn
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.engine import EpisodeKey, Request, SamplingWithStops
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.user_code.agents import EndpointLost, RunningAgent
from rlvlm.workers.user_code.client import CallEnv

#: If a reply takes longer, the endpoint begins its response, so that the client keeps waiting.
PATIENCE_S = 0.5
_ONLY_NUMBERS = "Only a number by itself counts as a reward."
_STATUS = re.compile(r"(?<![:\w.])(?<!line )400\b")


class _EndpointDied(Exception):
    """The episode must start again."""


class _EpisodeFailed(Exception):
    """The rollout can't sample one of its calls."""


@dataclass
class AgentPlayer:
    settings: Settings
    roles: Roles
    encodings: GroupEncodings
    sampling: Sampling
    for_training: bool
    counts: PlayCounts
    #: The episode's place in its group.
    index: int
    inputs: Inputs
    notes: AgentNotes

    async def play(self) -> Episode:
        assert self.roles.env and self.sampling.max_tokens
        number, most_replays = self.encodings.group_number, self.settings.cluster.max_restarts
        for _ in range(most_replays + 1):
            tokens = self.settings.episode_tokens(self.sampling.max_tokens)
            self._history, self._answered = History(self.encodings, tokens), list[Answered]()
            self._key, self._accepted_calls = EpisodeKey(number, self.index), 0
            try:
                async with self.roles.env.lease_process(number) as call_host:
                    self._call_host: CallEnv = call_host
                    outcome = await self._run_agent()
                    return self._episode(outcome, await self._call(RunningAgent.finish))
            except _EndpointDied:
                lost = "The agents' endpoint died. The episodes that it served start again."
                self.notes.warn_once("endpoint", lost)
            finally:
                self.roles.rollout.end_episode(self._key)
        raise TrainingError(
            f"Giving up on row {self.encodings.row.index}: the agents' endpoint died in each of "
            f"{most_replays} replays (cluster.max_restarts). Its node may be short of memory."
        )

    async def _run_agent(self) -> Outcome:
        """Answers its calls side by side, until it ends. Those still open then are cancelled."""
        group = self.encodings.group
        seed = derive_seed(group.seed, "env", self.index)
        await self._call(RunningAgent.start, self.encodings.row, seed, group.seed)
        wait_s = self.settings.cluster.timeout_s / 4  # Or the host would seem to hang.
        listening = asyncio.create_task(self._call(RunningAgent.next_event, wait_s))
        tasks: set[asyncio.Task[Any]] = {listening}
        try:
            while True:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
                tasks -= done
                if listening not in done:
                    continue
                if isinstance(event := listening.result(), Outcome):
                    return event
                if event:
                    tasks.add(asyncio.create_task(self._answer(event)))
                listening = asyncio.create_task(self._call(RunningAgent.next_event, wait_s))
                tasks.add(listening)
        except _EpisodeFailed as failure:
            return Outcome(failure=str(failure))
        finally:
            await cancel(tasks)

    async def _answer(self, call: ChatCall) -> None:
        answer: Reply | Refusal
        try:
            answer = await self._reply(await self._accept(call))
        except Refusal as refusal:
            answer = Refusal(*refusal.args)  # Its traceback would tie the group into a cycle.
        await self._call(RunningAgent.answer, call.number, answer)

    async def _accept(self, call: ChatCall) -> Turn:
        if self._accepted_calls == (most := self.settings.env.max_turns):
            message = f"The episode has made its {most} calls (env.max_turns)."
            raise Refusal(message, code=TOO_MANY_CALLS)
        self._require_room_for_images(call)
        self._accepted_calls += 1  # Already now, since other calls may come while it is encoded.
        try:
            self._override(call)
            return await self._history.turn_for(call)
        except Refusal:
            self._accepted_calls -= 1
            raise

    def _require_room_for_images(self, call: ChatCall) -> None:
        count = sum(len(images_in(message["content"])) for message in call.messages)
        if (most := self.roles.rollout.media_limit("image")) is not None and count > most:
            message = (
                f"The call has {count} images, over the {most} that vLLM was started for "
                "(rollout.engine_kwargs.limit_mm_per_prompt.image)."
            )
            raise Refusal(message, "messages", CONTEXT_TOO_LONG)

    def _override(self, call: ChatCall) -> None:
        """Takes out what the run decides, or the chat template has no use for, and says so."""
        assert self.sampling.max_tokens
        owned = [n for n, value in call.sampling.items() if vars(self.sampling).get(n) != value]
        if owned:
            self.notes.warn_once(
                "sampling",
                f"The agent sets {', '.join(owned)}, which the run overrides. Calls are sampled as "
                "rollout.temperature and the like say, and in validation as rollout.val does.",
            )
        if (call.max_tokens or 0) > self.sampling.max_tokens:
            self.notes.warn_once(
                "max_tokens",
                f"The agent asks for {call.max_tokens} tokens, and gets at most "
                f"{self.sampling.max_tokens} (rollout.max_tokens).",
            )
        known = self.inputs.encoder.template.option_names | {"tools"}
        if unread := sorted(call.template_options.keys() - known):
            text = f"The agent sets {', '.join(unread):.200}, which the chat template doesn't take."
            self.notes.warn_once("template", text)
            call.template_options = {k: v for k, v in call.template_options.items() if k in known}

    async def _reply(self, turn: Turn) -> Reply:
        call, spec = turn.call, self.encodings.spec
        sampling = asyncio.create_task(self.roles.rollout.sample(self._request(turn)))
        try:
            if not (await asyncio.wait([sampling], timeout=PATIENCE_S))[0]:
                await self._call(RunningAgent.accept, call.number)
            (sampled,) = await sampling
        finally:
            await cancel([sampling])
        if sampled.env_failure:
            raise _EpisodeFailed(sampled.env_failure)
        self.counts.add_turn(turn.context.segments, sampled.segments[0])
        ids, text = sampled.ids, before_stop(sampled.text, call.stop)
        end = spec.end_text(ids)
        reply = read_reply(text, turn.context.prefix, end, sampled.truncated, call, spec.tokenizer)
        reply.prompt_tokens, reply.completion_tokens = turn.context.tokens, len(ids)
        self._history.add(turn, sampled, reply.as_message())
        self._answered.append(Answered(turn, reply, text, end))
        return reply

    def _request(self, turn: Turn) -> Request:
        assert self.sampling.max_tokens
        call, segments, group = turn.call, turn.context.segments, self.encodings.group
        max_tokens = min(self.sampling.max_tokens, call.max_tokens or turn.room, turn.room)
        fields: dict[str, Any] = vars(self.sampling) | {"n": 1, "max_tokens": max_tokens}
        routes_from = 0
        if turn.shown and (last := turn.shown[-1]).sampled:
            earlier = [*last.context.segments, last.segment]
            routes_from = turn.context.routed_tokens(earlier, last.sampled.routes)
        return Request(
            segments[0],
            SamplingWithStops(**fields, exact_stops=call.stop),
            derive_seed(group.seed, self.index, call.number + 1),  # As an environment's turn's.
            self.encodings.row.index,
            earlier=segments[1:],
            episode=self._key,
            for_training=self.for_training,
            routes_from=routes_from,
            replica=self._key.group,  # Its caches hold what the group's calls share.
        )

    def _episode(self, outcome: Outcome, traffic: Traffic) -> Episode:
        row, refusal = self.encodings.row, traffic.last_refusal
        episode = episode_of(self._answered, traffic.delivered, row, self.encodings.spec.tokenizer)
        record = episode.record
        assert record and record.agent
        record.reward, record.errors = outcome.reward, traffic.refused_calls
        record.agent.abandoned = self._accepted_calls - episode.turns
        name = f"{time.strftime('%Y-%m-%d %H:%M:%S')}, row {row.index}, episode {self.index}"
        limit = refusal if refusal and refusal.is_limit and episode.turns else None
        if limit and limit.code == CONTEXT_TOO_LONG:
            episode.truncated = True
        if limit and outcome.reward is None and _is_ended_by(limit, outcome, traffic.was_cut_off):
            record.agent.stopped_by = str(limit)
            if outcome.failure:
                self.notes.log(f"{name}, at a limit", outcome)
        elif outcome.failure or not episode.turns:
            outcome = replace(outcome, failure=_cause(outcome, refusal))
            record.failure = f"agent: {outcome.failure}"
            record.tracebacks[record.failure] = outcome.trace
            if outcome.timed_out:
                record.timeouts += 1
            else:
                record.errors = max(record.errors, 1)  # A refused call has been counted already.
            self.notes.log_failure(name, outcome)
        self._remark_on(record, outcome, traffic)
        return episode

    def _remark_on(self, record: Record, outcome: Outcome, traffic: Traffic) -> None:
        """On what the agent may have passed over in silence."""
        assert record.agent
        warn_once, row = self.notes.warn_once, self.encodings.row
        for code, refusal in traffic.refusals.items():
            warn_once(code, f"A call of the agent on row {row.index} was refused: {refusal}")
        if record.agent.abandoned and not record.failure:
            warn_once(
                "abandoned",
                f"On row {row.index}, the agent did not wait for a call's reply. Such a call is "
                "not trained on, and is counted in env/abandoned.",
            )
        is_unscored = record.reward is None and not (
            self.inputs.scorer.rewards or record.failure or record.agent.stopped_by
        )
        if outcome.other_type:
            warn_once("result", f"The agent gave a {outcome.other_type}. {_ONLY_NUMBERS}")
        elif outcome.text and ("reward" in outcome.text.lower() or not self.inputs.scorer.rewards):
            warn_once("result", f"The agent gave the text {outcome.text!r}. {_ONLY_NUMBERS}")
        elif is_unscored and self.settings.algorithm.uses_rewards:
            warn_once(
                "result",
                f"On row {row.index}, the agent gave no reward, and reward.functions is empty. A "
                "function must return a number, and a program print one as its last line.",
            )
        messages = [message for done in self._answered for message in done.turn.call.messages]
        could_send = row.images and "image" in self.encodings.spec.adapter.modalities()
        if could_send and messages and not any(images_in(m["content"]) for m in messages):
            warn_once(
                "images",
                f"Row {row.index} has an image, but the agent sent none to the model. It gets "
                "them as `images`, and sends each as a part of type image_url.",
            )

    async def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        if isinstance(result := await self._call_host(method, *args), EndpointLost):
            raise _EndpointDied
        return result


def _is_ended_by(limit: Refusal, outcome: Outcome, was_cut_off: bool) -> bool:
    """Whether it gave up, or let the error through, and did not go on to fail in another way."""
    if not outcome.failure or (was_cut_off and outcome.causes):
        return True
    # Plain HTTP clients report only the status.
    return limit.message[:30] in outcome.causes or bool(_STATUS.search(outcome.causes))


def _cause(outcome: Outcome, refusal: Refusal | None) -> str:
    if refusal and (not outcome.failure or refusal.message[:30] not in outcome.failure):
        return f"{outcome.failure or 'it ended'}, after its last call was refused: {refusal}"
    return outcome.failure or (
        "it ended without a reply from the model. Its client must use the OPENAI_BASE_URL and "
        "OPENAI_API_KEY that it is given"
    )
