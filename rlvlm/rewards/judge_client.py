"""The connection to a judge's server, which sends each key only to the host that it is for."""

import os
from typing import Any
from urllib.parse import urlsplit

from rlvlm.redaction import remember_secrets
from rlvlm.rewards.extras import Server
from rlvlm.rewards.judge_settings import USUAL_KEY, JudgeSettings

#: Some servers want a key even though they accept any.
_NO_KEY = "no-key-was-given"
#: The `openai` client adds others from the environment: an organisation, a project, and whatever
#: OPENAI_CUSTOM_HEADERS holds.
_PLAIN_HEADERS = {
    *("host", "connection", "user-agent", "accept", "accept-encoding"),
    *("content-type", "content-length", "transfer-encoding"),
}


def api_key(settings: JudgeSettings) -> str | None:
    """The key that goes to the judge's `url`, if any does."""
    if settings.api_key_env:
        return os.environ.get(settings.api_key_env)
    return os.environ.get(USUAL_KEY) if _is_openai(str(settings.url)) else None


def open_client(settings: JudgeSettings, server: Server | None) -> Any:
    """An `openai.AsyncOpenAI` that makes no retries and has no deadline of its own."""
    import openai  # Here, since it takes a second, and the driver builds a Judge too.

    url, key = (server.url, server.key) if server else (str(settings.url), api_key(settings))
    remember_secrets({"api_key": key})  # A refusal may repeat it.

    async def keep_secrets(request: Any) -> None:
        """Runs for every request, also for one that follows a redirect."""
        is_the_judge = _is_same_server(url, str(request.url))
        if is_the_judge and not server and _is_openai(url):
            return
        for name in set(request.headers) - _PLAIN_HEADERS:
            del request.headers[name]
        request.headers["Authorization"] = f"Bearer {key if key and is_the_judge else _NO_KEY}"

    hooks = {"request": [keep_secrets]}
    return openai.AsyncOpenAI(
        base_url=url,
        api_key=key or _NO_KEY,
        max_retries=0,
        timeout=openai.Timeout(None, connect=10),
        http_client=openai.DefaultAioHttpClient(trust_env=not server, event_hooks=hooks),
    )


def _is_openai(url: str) -> bool:
    """Whether the OPENAI_ variables are meant for this address."""
    if (stated := os.environ.get("OPENAI_BASE_URL")) and _origin(stated) == _origin(url):
        return True
    scheme, host, port = _origin(url)
    return (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com")


def _is_same_server(url: str, target: str) -> bool:
    """A redirect from http to https stays on the same server."""
    scheme, host, port = _origin(url)
    is_upgrade = (scheme, port) == ("http", 80) and _origin(target) == ("https", host, 443)
    return is_upgrade or _origin(target) == (scheme, host, port)


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
