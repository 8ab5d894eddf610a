"""A stand-in for an OpenAI-compatible server, on loopback."""

import asyncio
import socket
import threading
from contextlib import AbstractContextManager

from aiohttp import web


class StubJudge(AbstractContextManager):
    """`answer` is a coroutine function of a request's text. It gives a reply's, or a Response."""

    def __init__(self, answer):
        self.answer, self.requests, self.keys = answer, [], set()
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
        self.keys.add(request.headers["Authorization"])
        if not isinstance(said := await self.answer(text_of(body)), str):
            return said
        reason = "length" if said.endswith("…") else "stop"
        message = {"role": "assistant", "content": said.removesuffix("…")}
        return web.json_response({"choices": [{"message": message, "finish_reason": reason}]})


def text_of(body):
    content = body["messages"][0]["content"]
    return content if isinstance(content, str) else content[-1]["text"]
