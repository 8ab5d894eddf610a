"""The options of the built-in reward `judge`, which stand under `reward.kwargs.judge`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, get_origin, get_type_hints
from urllib.parse import urlsplit

from rlvlm.errors import UserError, require
from rlvlm.redaction import redact
from rlvlm.rewards.loading import JUDGE, Reward
from rlvlm.settings.limits import Count, Natural, OptionalCount, at_least, check_limits
from rlvlm.settings.templates import Template, read_text

USUAL_KEY = "OPENAI_API_KEY"
USUAL_MAX_TOKENS = 1024
USUAL_PROMPT = (
    "Judge how well the response below answers the question. "
    "If a reference answer is given, take it as correct."
)
_SERVED_ONLY = ("tensor_parallel", "engine_kwargs")


@dataclass
class JudgeSettings:
    url: str | None = None
    model: str | None = None
    path: str | None = None
    prompt: str = USUAL_PROMPT
    api_key_env: str | None = None
    images: bool = True
    max_tokens: OptionalCount = USUAL_MAX_TOKENS
    temperature: Annotated[float | int | None, at_least(0)] = 0.0
    structured: bool = True
    max_retries: Natural = 6
    extra_body: dict[str, Any] = field(default_factory=dict)
    tensor_parallel: Count = 1
    engine_kwargs: dict[str, Any] = field(default_factory=dict)

    def template(self, key: str) -> Template:
        """`{completion}` and its like are taken for Jinja's `{{ completion }}`."""
        text = self.prompt
        if re.fullmatch(r"\S+\.(txt|md|jinja2?|j2)", text):
            text = read_text(text, f"{key}.prompt")
        names = "question|prompt|answer|completion|conversation"
        return Template(re.sub(rf"(?<!{{){{({names})}}(?!}})", r"{{ \1 }}", text), f"{key}.prompt")


def judges_among(rewards: Sequence[Reward], kwargs: Mapping[str, Any]) -> dict[str, JudgeSettings]:
    """By the reward's name. A user's own function may be called `judge` too."""
    names = [reward.name for reward in rewards if reward.source == JUDGE]
    return {name: _checked(kwargs.get(name, {}), f"reward.kwargs.{name}") for name in names}


def _checked(given: Any, key: str) -> JudgeSettings:
    require(key, given, isinstance(given, Mapping), "a dict, such as {url: ..., model: ...}")
    kinds = get_type_hints(JudgeSettings)
    _refuse_secrets(given, key)
    for name, value in given.items():
        if name not in kinds:
            raise UserError(f"There is no setting {key}.{name}. A judge has {', '.join(kinds)}.")
        kind = dict if get_origin(kinds[name]) is dict else kinds[name]
        expected = getattr(kind, "__name__", str(kind))
        require(f"{key}.{name}", value, isinstance(value, kind), f"of the type {expected}")
    check_limits(settings := JudgeSettings(**given), f"{key}.")
    if bool(settings.url) == bool(settings.path):
        raise UserError(
            f"Set one of {key}.url, a server's address, and {key}.path, a model to serve."
        )
    if url := settings.url:
        valid = urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname is not None
        require(f"{key}.url", url, valid, "an address such as http://host:8000/v1")
        require(f"{key}.model", "null", bool(settings.model), "the model's name on that server")
        for name in given.keys() & _SERVED_ONLY:
            raise UserError(f"{key}.{name} is for a judge that rlvlm serves, from {key}.path.")
    if settings.api_key_env not in (None, USUAL_KEY, *os.environ):
        # Not its value, which may be the key itself.
        raise UserError(f"{key}.api_key_env must name an environment variable that is set.")
    settings.template(key)
    return settings


def _refuse_secrets(given: Mapping[str, Any], key: str) -> None:
    url = str(given.get("url"))
    try:
        address = urlsplit(url)
    except ValueError:
        raise UserError(f"{key}.url must be an address such as http://host:8000/v1.") from None
    if "api_key" in given or "@" in address.netloc or redact(url) != url:
        raise UserError(
            f"{key}.{'api_key' if 'api_key' in given else 'url'} holds a secret. Put the key in "
            f"an environment variable, and give that variable's name as {key}.api_key_env."
        )
