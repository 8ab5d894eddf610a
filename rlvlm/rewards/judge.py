"""The built-in reward that asks a model on an OpenAI-compatible server."""

import base64
import io
import os
from collections.abc import Callable
from typing import Any

from PIL import Image

from rlvlm.rewards.conventions import Caller, RewardRequest
from rlvlm.rewards.extras import Log, Pictures, Server
from rlvlm.rewards.judge_settings import JudgeSettings
from rlvlm.rewards.judge_text import judge_prompt, read_score
from rlvlm.rewards.results import NoScore

#: A video is shown as so many of its frames.
FRAMES = 8


class Judge(Caller):
    """Each completion is a request of its own."""

    def __init__(self, name: str, settings: JudgeSettings) -> None:
        self.name, self.settings = name, settings
        self.template = settings.template(f"reward.kwargs.{name}")
        self.wanted = {"messages", "images"} if settings.images else {"messages"}
        self._clients: dict[Server | None, Any] = {}
        self._encoded: tuple[Pictures | None, list[dict[str, Any]]] = None, []

    def _outputs(
        self, convention: str, group: RewardRequest, message: Callable[..., dict], log: Log
    ) -> list[Any]:
        async def scores() -> list[float]:
            return [await self._score(group.select([index])) for index in range(log.count)]

        return [scores()]

    async def _score(self, group: RewardRequest) -> float:
        import openai  # Here, since it takes a second, and the driver builds a Judge too.

        settings, server = self.settings, group.servers.get(self.name)
        text, parts = judge_prompt(self.template, group), self._image_parts(group.pictures)
        content = [*parts, {"type": "text", "text": text}] if parts else text
        sampling = {"max_tokens": settings.max_tokens, "temperature": settings.temperature}
        body = {name: value for name, value in sampling.items() if value is not None}
        client = self._client(server)
        try:
            reply = await client.chat.completions.create(
                model=server.model if server else settings.model,
                messages=[{"role": "user", "content": content}],
                extra_body=body | settings.extra_body,
            )
        except openai.APIError as error:
            said = f"{type(error).__name__}: {error.body or error.__cause__ or error}"
            said = said.replace(client.api_key, "(the key)")  # A refusal may repeat it.
            raise ConnectionError(f"{client.base_url}: {said}") from None
        choice = reply.choices[0]
        said, is_cut = choice.message.content or "", choice.finish_reason == "length"
        if (score := read_score(said, is_cut)) is None:
            cut = f", cut off at reward.kwargs.{self.name}.max_tokens" * is_cut
            raise NoScore(f"its reply has no score from 0 to 1{cut}: {said[-80:]!r}")
        return score

    def _client(self, server: Server | None) -> Any:
        import openai

        if server not in self._clients:
            key = os.environ.get(self.settings.api_key_env) or "no-key-was-given"
            self._clients[server] = openai.AsyncOpenAI(
                base_url=server.url if server else self.settings.url,
                api_key=server.key if server else key,
                max_retries=1 if server else self.settings.max_retries,
                http_client=openai.DefaultAioHttpClient(trust_env=not server),
            )
        return self._clients[server]

    def _image_parts(self, pictures: Pictures | None) -> list[dict[str, Any]]:
        """The last group's are kept, since its completions come one after another."""
        if not (pictures and self.settings.images):
            return []
        if self._encoded[0] is not pictures:
            frames = [f for own in pictures.videos for f in own[:: -(-len(own) // FRAMES)]]
            self._encoded = pictures, [_part(image) for image in (*pictures.images, *frames)]
        return self._encoded[1]


def _part(image: Image.Image) -> dict[str, Any]:
    image.save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
