"""A stand-in for an OpenAI-compatible server, on loopback."""

import asyncio
import socket
import threading
import time
from contextlib import AbstractContextManager

from aiohttp import web


class StubJudge(AbstractContextManager):
    """`answer` is a coroutine function of a request's text. It gives a reply's, or a Response."""

    def __init__(self, answer, refuse=lambda body: None):
        """`refuse` gets the whole request first, and may give a Response instead."""
        self.answer, self.refuse = answer, refuse
        self.requests, self.keys, self.headers = [], set(), []
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        listening = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
        self._run(self._start(listening))

    def __exit__(self, *_):
        self.die()
        self.loop.call_soon_threadsafe(self.loop.stop)

    def die(self):
        self._run(self.runner.cleanup())

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def _start(self, listening):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._reply)
        self.runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.SockSite(self.runner, listening, backlog=1024).start()

    async def _reply(self, request):
        self.requests.append(body := await request.json())
        self.keys.add(request.headers.get("Authorization"))
        self.headers.append(dict(request.headers))
        if (refusal := self.refuse(body)) is not None:
            return refusal
        if not isinstance(said := await self.answer(text_of(body)), str):
            return said
        reason = "length" if said.endswith("…") else "stop"
        message = {"role": "assistant", "content": said.removesuffix("…")}
        return web.json_response({"choices": [{"message": message, "finish_reason": reason}]})


def text_of(body):
    content = body["messages"][0]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def error(status, message, headers=None, **fields):
    """In OpenAI's form."""
    body = {"error": {"message": message, **fields}}
    return web.json_response(body, status=status, headers=headers)


class RateLimit:
    """A `refuse` that lets so many requests through in each window of time."""

    def __init__(self, count, window_s, says_when=True):
        self.count, self.window_s, self.says_when = count, window_s, says_when
        self.accepted = []

    def __call__(self, body):
        now = time.monotonic()
        if len(self.accepted) >= self.count and now < self.accepted[-self.count] + self.window_s:
            headers = {"Retry-After": str(self.window_s)} if self.says_when else None
            return error(429, "Rate limit reached.", headers)
        self.accepted.append(now)
        return None


def asking(stub, **options):
    """The overrides that make the stub a run's only reward."""
    options = {"url": stub.url, "model": "m"} | options
    settings = (f"reward.kwargs.judge.{name}={value}" for name, value in options.items())
    return ["reward.functions=[judge]", *settings]
