"""The built-in reward that asks a model on an OpenAI-compatible server."""

import asyncio
import base64
import io
import itertools
import random
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from rlvlm.redaction import redact
from rlvlm.rewards.conventions import Caller, MakeMessage, RewardRequest
from rlvlm.rewards.extras import Log, Pictures, Server
from rlvlm.rewards.judge_client import api_key, open_client
from rlvlm.rewards.judge_errors import ServerError
from rlvlm.rewards.judge_fields import Fields
from rlvlm.rewards.judge_replies import read_score
from rlvlm.rewards.judge_settings import JudgeSettings
from rlvlm.rewards.judge_text import judge_prompt
from rlvlm.rewards.judge_throttle import Throttle
from rlvlm.rewards.scores import Failure

#: A video is shown as so many of its frames.
FRAMES = 8

# By address, since two judges on one server share its limit.
_throttles: dict[str, Throttle] = defaultdict(Throttle)
_numbers = itertools.count()


class JudgeFailed(Exception):
    """The judge gave a completion no score."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class _Reply(NamedTuple):
    text: str
    is_cut: bool
    #: Whether the model or the server's filter declined to judge this text.
    is_refusal: bool


class Judge(Caller):
    """Each completion is a request of its own."""

    def __init__(self, name: str, settings: JudgeSettings) -> None:
        self.name, self.settings = name, settings
        self._key = f"reward.kwargs.{name}"
        self.template = settings.template(self._key)
        self.wanted = {"messages", "images"} if settings.images else {"messages"}
        self._fields = Fields(settings, self._key)
        self._clients: dict[Server | None, Any] = {}
        self._encoding: tuple[Pictures, asyncio.Task[list[dict[str, Any]]]] | None = None

    def throttle(self, group: RewardRequest) -> Throttle:
        return _throttles[self._url(group)]

    def _outputs(
        self, convention: str, group: RewardRequest, make_message: MakeMessage, log: Log
    ) -> list[Any]:
        async def scores() -> list[float]:
            return [await self._score(group.select([index]), log) for index in range(log.count)]

        return [scores()]

    async def _score(self, group: RewardRequest, log: Log) -> float:
        reply = await self._ask(group, self._fields.asks_for_json)
        if reply.is_cut and not reply.text and self._fields.make_room_for_reasoning():
            reply = await self._ask(group, self._fields.asks_for_json)
        if reply.is_cut and reply.text.lstrip().startswith("{") and self._fields.asks_for_json:
            # A model that is held to a schema may never close its string.
            reply = await self._ask(group, as_json=False)
        column, text = f"{self.name}_reply", redact(reply.text)
        if reply.is_refusal:
            cause = f"it refused to judge the completion: {text[-80:]!r}"
            raise JudgeFailed(Failure(cause, blames_completion=True, extra={column: text}))
        if (score := read_score(reply.text, reply.is_cut)) is None:
            cut = f", cut off at {self._key}.max_tokens" if reply.is_cut else ""
            cause = f"its reply has no score from 0 to 1{cut}: {text[-80:]!r}"
            raise JudgeFailed(Failure(cause, answered=True, extra={column: text}))
        log.log_extra(column, [text])
        return score

    async def _ask(self, group: RewardRequest, as_json: bool, may_retry: bool = True) -> _Reply:
        """Asks again after a rate limit, a passing error, or the refusal of an optional field."""
        import openai

        server, throttle = group.servers.get(self.name), self.throttle(group)
        number = next(_numbers)
        if server not in self._clients:
            self._clients[server] = open_client(self.settings, server)
        text, parts = judge_prompt(self.template, group, as_json), await self._image_parts(group)
        content = [*parts, {"type": "text", "text": text}] if parts else text
        most_retries = 0
        if may_retry:
            most_retries = 1 if server else self.settings.max_retries
        retries, refused, is_up = 0, set[str](), False
        while True:
            async with throttle.turn(number):
                optional, sent_at = self._fields.optional(as_json, refused), time.monotonic()
                # As of now, since another request may get its answer before this one's refusal.
                had_worked = self._fields.have_worked
                try:
                    response = await self._clients[server].chat.completions.create(
                        model=server.model if server else self.settings.model,
                        messages=[{"role": "user", "content": content}],
                        extra_body=optional | self.settings.extra_body,
                    )
                except openai.APIError as raised:
                    error = ServerError.of(raised)
                else:
                    throttle.answered()
                    self._fields.worked_without(refused)
                    return self._reply_in(response, group)
                if error.is_rate_limit:
                    if throttle.refused(sent_at, error.retry_after, most_retries):
                        continue
                    raise self._failed(error, group)
            if field := error.refused_field(optional, had_worked):
                refused.add(field)
            elif error.may_pass and retries < most_retries:
                backoff = min(0.5 * 2**retries, 8) * random.uniform(0.75, 1)
                await asyncio.sleep(error.retry_after or backoff)
                retries += 1
            elif error.status != 500 or not retries:
                raise self._failed(error, group)
            elif not is_up and await self._answers_without_the_completion(group, as_json):
                # It may have only just recovered, so the completion gets one more try.
                is_up = True
            else:
                raise self._failed(replace(error, is_up=is_up), group)

    async def _answers_without_the_completion(self, group: RewardRequest, as_json: bool) -> bool:
        """Tells an outage from a text that makes the server fail, since both give a 500."""
        empty = replace(group, completions=[""], messages=(), last_turns=())
        try:
            await self._ask(empty, as_json, may_retry=False)
        except JudgeFailed:
            return False
        return True

    def _reply_in(self, response: Any, group: RewardRequest) -> _Reply:
        if not getattr(response, "choices", None):
            shown = response.to_dict() if hasattr(response, "to_dict") else response
            raise self._failed(ServerError(200, f"Its response has no choices: {shown}"), group)
        choice = response.choices[0]
        content = getattr(choice.message, "content", None) or ""
        if isinstance(content, list):  # Mistral's reasoning models reply in parts.
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        refusal = getattr(choice.message, "refusal", None)
        is_refusal = bool(refusal) or choice.finish_reason == "content_filter"
        return _Reply(refusal or content, choice.finish_reason == "length", is_refusal)

    def _failed(self, error: ServerError, group: RewardRequest) -> JudgeFailed:
        cause = f"{self._url(group)}: {' '.join(redact(error.text).split()):.300}"
        if error.status in (401, 403) and self.settings.url and not api_key(self.settings):
            cause += f" (no key was sent: name its environment variable in {self._key}.api_key_env)"
        return JudgeFailed(Failure(cause, blames_completion=error.blames_completion))

    def _url(self, group: RewardRequest) -> str:
        server = group.servers.get(self.name)
        return server.url if server else str(self.settings.url)

    async def _image_parts(self, group: RewardRequest) -> list[dict[str, Any]]:
        """The last group's are kept, since its completions come one after another."""
        if not ((pictures := group.pictures) and self.settings.images):
            return []
        if not self._encoding or self._encoding[0] is not pictures:
            # On a thread, since decoding a video would hold up every other request.
            self._encoding = pictures, asyncio.create_task(asyncio.to_thread(_parts, pictures))
        return await asyncio.shield(self._encoding[1])


def _parts(pictures: Pictures) -> list[dict[str, Any]]:
    frames = [frame for video in pictures.videos for frame in video[:: -(-len(video) // FRAMES)]]
    return [_part(image) for image in (*pictures.images, *frames)]


def _part(image: Image.Image) -> dict[str, Any]:
    image.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
