"""Serves Chat Completions on loopback, to the agents of one host.

It samples nothing itself. The driver takes each call with `next_event`, and gives its `answer`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from rlvlm.agents.calls import MODEL, ChatCall, EndpointSetup, Refusal, Reply, Traffic
from rlvlm.agents.episodes import EXPIRED, Exchange, ServedEpisode
from rlvlm.agents.images import ImageCache
from rlvlm.agents.parameters import read_body, read_call
from rlvlm.agents.responses import error_json, model_json, models_json, waiting_event

#: A client that waits for its reply hears something this often, so that it doesn't time out.
KEEP_ALIVE_S = 1.0
#: How long a response waits to learn its status, if the client doesn't say when it would give up.
STATUS_WAIT_S = 30.0
#: All of a step's agents may connect at the same moment.
_BACKLOG = 4096
_JSON, _EVENTS = "application/json", "text/event-stream"
_TOO_EARLY = (
    "This key was read when the agent's libraries were imported, before any episode. Make the "
    "client, and call the model, inside the agent's function."
)


class Endpoint:
    def __init__(self, setup: EndpointSetup) -> None:
        self._setup, self._most_bytes = setup, int(setup.most_request_mb * 1e6)
        self._episodes: dict[str, ServedEpisode] = {}

    async def start(self) -> str:
        """Gives its base URL."""
        app = web.Application(middlewares=[self._with_errors])
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._describe_model)
        # A request whose client has gone is cancelled, which is how a retry is told from a repeat.
        self._runner = runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=_BACKLOG).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def stop(self) -> None:
        for key in [*self._episodes]:
            self.close(key)
        await self._runner.cleanup()

    def open(self, key: str, most_images: int) -> None:
        """From now on the key works. A call may have `most_images`."""
        setup = self._setup
        images = ImageCache(max(most_images, 1), setup.data, setup.image_folder)
        self._episodes[key] = ServedEpisode(images, most_images)

    async def next_event(self, key: str) -> ChatCall | Exception | None:
        """The episode's next call, or why it can't go on. None once it is closed."""
        episode = self._episodes.get(key)
        return await episode.events.get() if episode else None

    def accept(self, key: str, number: int) -> None:
        """The call will get no error, so its response may begin before its reply is there."""
        self._episodes[key].exchanges[number].accepted.set()

    def answer(self, key: str, number: int, answer: Reply | Refusal) -> None:
        self._episodes[key].exchanges[number].settle(answer)

    def is_storing(self, key: str) -> bool:
        return self._episodes[key].storing > 0

    def close(self, key: str) -> Traffic:
        if not (episode := self._episodes.pop(key, None)):
            return Traffic()
        episode.close()
        return episode.traffic

    @web.middleware
    async def _with_errors(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Checks the key before any of the body is read, and gives each error OpenAI's form."""
        key = _key_of(request)
        episode = self._episodes.get(key)
        try:
            is_import_key = key == self._setup.import_key
            if not episode and not (is_import_key and request.method == "GET"):
                message = _TOO_EARLY if is_import_key else EXPIRED
                raise Refusal(message, code="invalid_api_key", status=401)
            return await handler(request)
        except Refusal as error:
            refusal = error
        except web.HTTPClientError as error:
            message = (
                f"There is no {request.method} {request.path!a:.100}. Set the client to use Chat "
                "Completions: only POST /v1/chat/completions and GET /v1/models are served."
            )
            refusal = Refusal(message, code="unknown_url", status=error.status)
        except web.RequestPayloadError as error:
            refusal = Refusal(f"The body can't be read: {error!s:.200}", code="invalid_json")
        if episode and request.method != "GET":  # Some clients look for other servers' pages.
            episode.note_refusal(refusal)
        return web.Response(body=error_json(refusal), status=refusal.status, content_type=_JSON)

    async def _list_models(self, request: web.Request) -> web.StreamResponse:
        return web.Response(body=models_json(MODEL), content_type=_JSON)

    async def _describe_model(self, request: web.Request) -> web.StreamResponse:
        """Any name means the policy."""
        return web.Response(body=model_json(request.match_info["name"]), content_type=_JSON)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        episode = self._episodes[_key_of(request)]
        exchange, streams, with_usage = await self._read(request, episode)
        response = web.StreamResponse(headers={"Content-Type": _EVENTS if streams else _JSON})
        exchange.waiting_requests += 1
        try:
            with suppress(ConnectionError):  # The client has gone, and may come back with a retry.
                await _wait(exchange, request, response, streams)
                if isinstance(answer := exchange.answer.result(), Refusal):
                    if not response.prepared:
                        raise Refusal(*answer.args)
                    episode.note_refusal(answer, is_cut_off=True)
                    if streams:
                        await response.write_eof(b"data: %s\n\n" % error_json(answer))
                    elif request.transport:  # The client retries, and then gets the status.
                        request.transport.abort()
                    return response
                await response.prepare(request)
                # Before the write, since the agent may end as soon as it has read it.
                episode.note_delivery(exchange)
                await response.write_eof(
                    answer.as_events(with_usage) if streams else answer.as_json()
                )
        finally:
            exchange.waiting_requests -= 1
        return response

    async def _read(
        self, request: web.Request, episode: ServedEpisode
    ) -> tuple[Exchange, bool, bool]:
        """The request's call, whether it asks for a stream, and whether for usage in that."""
        if (request.content_length or 0) > self._most_bytes:
            raise self._too_large()
        given = read_body(await self._body(request))
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        model = given.get("model") or MODEL
        exchange = await episode.exchange_for(read_call(given), model, is_retry)
        with_usage = given.get("stream_options", {}).get("include_usage", False)
        return exchange, given.get("stream", False), with_usage

    async def _body(self, request: web.Request) -> bytes:
        """`request.read` would keep it in memory for as long as the call waits."""
        pieces, size = [], 0
        async for piece in request.content.iter_any():
            pieces.append(piece)
            if (size := size + len(piece)) > self._most_bytes:
                raise self._too_large()
        return b"".join(pieces)

    def _too_large(self) -> Refusal:
        message = f"The body is over the {self._setup.most_request_mb:g} MB of env.max_request_mb."
        return Refusal(message, code="request_too_large", status=413)


async def _wait(
    exchange: Exchange, request: web.Request, response: web.StreamResponse, streams: bool
) -> None:
    """Until the answer is there. Meanwhile it sends what clients skip: spaces, or empty chunks.

    That settles the status, so it begins once the call is accepted, or the client might give up.
    """
    wait_s = STATUS_WAIT_S
    with suppress(KeyError, ValueError):
        wait_s = min(wait_s, float(request.headers["x-stainless-read-timeout"]) / 2)
    with suppress(TimeoutError):
        await asyncio.wait_for(exchange.accepted.wait(), wait_s)
    while not exchange.answer.done():
        await response.prepare(request)
        await response.write(waiting_event(exchange.head) if streams else b" ")
        await asyncio.wait([exchange.answer], timeout=KEEP_ALIVE_S)


def _key_of(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
