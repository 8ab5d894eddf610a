"""Keeps passwords and keys out of what a run saves, prints and shows to the model.

A secret is known by its place (a URL's password, a header, a setting called `api_key`), by its
shape (`sk-...`), or because this process's environment or settings hold it.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TextIO

#: It names rlvlm, so that no setting has it by chance.
REDACTED = "[redacted-by-rlvlm]"

#: The ends of names that always mean a secret.
_SECRET_NAME = (
    r"(?:(?:api|access|secret|private|license|subscription|account|auth)[_-]?keys?"
    r"|(?:api|access|auth|bearer|hf|hub|refresh|security|session)[_-]?token"
    r"|(?:api|app|client)[_-]?secret|passw(?:or)?d|passphrase|authorization|credentials?|cookie)"
)
#: The ends of names that mean a secret in a URL's query.
_QUERY_NAME = r"(?:key|token|secret|auth|pwd|pass|sig|signature|appid)"
_RANDOM = r"(?=[A-Za-z]*\d)[A-Za-z\d]{16}"
#: Letters with digits, and so neither a word nor a number.
_MIXED = r"(?=[\w.~+/=-]{0,200}\d)(?=[\w.~+/=-]{0,200}[A-Za-z])[\w.~+/=-]{8,}"
#: In each, the group `secret` is what goes. Every search starts at a fixed text or a word's
#: start, since the policy may have written megabytes of the input.
_URL_PASSWORDS = (
    # A URL's password, which may hold any punctuation. Digits before a slash are a port, and a
    # quote before a comma or a bracket ends the URL.
    r"://[^\s/:@\[\]]{0,200}:(?!\d+[/?#,'\"])"
    r"(?P<secret>(?:[^\s'\"]|['\"](?![,:)\]}>])){1,300})@(?=[\w\[])",
    # The same after an email address.
    r"://[\w.+-]{1,100}@[\w.-]{1,100}:(?P<secret>[^\s/'\"]{1,300})@(?=\w)",
    r"(?i)[?&;](?:passw(?:or)?d|pwd)=(?P<secret>[^\s'\"&;()<>\[]+)",
)
_OTHERS = (
    r"://(?P<secret>[\w.~%+=-]{20,})@",
    rf"(?i)[?&;](?:[\w-]{{0,40}}[_-])?(?:{_SECRET_NAME}|{_QUERY_NAME})=(?P<secret>[\w.~%+/=:-]{{6,}})",
    r"[?&]code=(?P<secret>[\w.~%+/=-]{20,})",
    r"(?i)authorization['\"]?[:=,] ?b?['\"]?(?:bearer|basic|token) (?P<secret>[\w.~+/=-]{6,})",
    r"\bBearer (?P<secret>(?![A-Za-z]{1,19}\b(?![_-]))[\w.~+/=-]{8,})",
    rf"(?i){_SECRET_NAME}(?:['\"]: ?|[=:] ?)b?['\"](?!bearer |basic )(?P<secret>[^'\"\s]{{6,}})",
    rf"(?i){_SECRET_NAME}=(?P<secret>[^\s'\"&,;(){{}}\[\]<>$]{{6,}})",
    # A command's flag, also in the list that `subprocess` quotes.
    rf"(?i)--(?:[\w-]{{0,40}}-)?(?:{_SECRET_NAME}|token)(?:=| |', ')(?P<secret>{_MIXED})",
    r"\bcurl\b.{0,300}?(?: |')(?:-u|--user)(?: |', ')[^\s:]{0,200}:(?P<secret>[^\s'\"]+)",
    rf"(?i)(?:\btoken=['\"]?|['\"]token['\"]: ?['\"])(?P<secret>{_MIXED})",
    r"(?i)api[_ -]?key(?: provided)?: ?(?P<secret>(?![A-Za-z]+\b(?![_-]))[\w.~+/=-]{8,})",
    # The shapes of OpenAI's, Anthropic's, Hugging Face's, GitHub's, Google's, AWS's and Slack's
    # keys, of Telegram's bots, and of a JSON web token.
    rf"(?<![\w-])(?P<secret>(?:sk-|xox[abp]-)[\w-]{{0,100}}?{_RANDOM}[\w-]*)",
    r"\b(?P<secret>(?:hf|gh[opsu])_[A-Za-z\d]{30,}|github_pat_\w{30,}|AIza[\w-]{35})",
    r"\b(?P<secret>A[KS]IA[A-Z\d]{16})\b",
    r"(?:hooks\.slack\.com/services/|/bot\d+:)(?P<secret>[\w/-]{20,})",
    r"(?<![\w-])(?P<secret>eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)",
)
_PASSWORD_PATTERNS = [re.compile(pattern) for pattern in _URL_PASSWORDS]
_PATTERNS = _PASSWORD_PATTERNS + [re.compile(pattern) for pattern in _OTHERS]
#: How a tool's result begins when the tool has caught an error itself.
_AN_ERROR = re.compile(
    r"(?is)\W*(?:HTTP )?[45]\d\d\b|.{0,300}?(?:error|exception|traceback|fail|fatal|unable|refused"
    r"|denied|invalid|unauthori|forbidden|not found|timed? ?out|exceeded|(?:could|can) ?n[o']?t)"
)
_ENDS_IN_SECRET = re.compile(rf"(?i){_SECRET_NAME}$")
#: These also have other meanings, as in `image_key` and `eos_token`.
_VAGUE_NAME = re.compile(r"(?i)(?:^|(?<!answer)[_-])(?:key|token|secret|auth)$")
#: A word or a column's name, such as `elephant` or `meta.label_2`.
_PLAIN_NAME = re.compile(r"[A-Za-z]+(?:[_.][A-Za-z]+)*(?:_?\d{1,2})?")

_remembered: set[str] = set()


def redact(text: str) -> str:
    """The text with REDACTED for each secret. Call it before cutting a text short.

    >>> redact("could not reach postgres://me:hunter2@db/shop")
    'could not reach postgres://me:[redacted-by-rlvlm]@db/shop'
    """
    return _redact(text, _PATTERNS)


def redact_observation(text: str) -> str:
    """Unless it reads as an error, it loses less: a page or a signed link may be the task."""
    return _redact(text, _PATTERNS if _AN_ERROR.match(text) else _PASSWORD_PATTERNS)


def redact_settings(value: Any, name: str = "") -> Any:
    """A copy of a tree of settings that is safe to save."""
    if isinstance(value, Mapping):
        return {key: redact_settings(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_settings(item, name) for item in value]
    if _is_secret(name, value):
        return REDACTED
    # An export takes its chat template from the saved settings.
    return redact(value) if isinstance(value, str) and name != "chat_template" else value


def remember_secrets(settings: Mapping[str, Any]) -> None:
    """From now on, this process redacts the secrets of these settings wherever they are quoted."""
    _remembered.update(secret for secret in _secrets_in(settings, "") if _is_distinctive(secret))


class RedactedStream:
    """Stands in for `sys.stdout` or `sys.stderr`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _redact(text: str, patterns: list[re.Pattern[str]]) -> str:
    names = filter(_may_name_a_secret, os.environ)
    in_environment = {os.environ[name] for name in names if _is_secret(name, os.environ[name])}
    known = _remembered | {value for value in in_environment if _is_distinctive(value)}
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    for pattern in patterns:
        text = pattern.sub(_without_secret, text)
    return text


def _without_secret(found: re.Match[str]) -> str:
    start, end = (position - found.start() for position in found.span("secret"))
    return found[0][:start] + REDACTED + found[0][end:]


@cache
def _may_name_a_secret(name: str) -> bool:
    return bool(_ENDS_IN_SECRET.search(name) or _VAGUE_NAME.search(name))


def _is_secret(name: str, value: Any) -> bool:
    """Whether a setting's or a variable's whole value is one. A file's path is not."""
    if _ENDS_IN_SECRET.search(name):
        text = str(value) if isinstance(value, str | int) else ""
        return len(text) >= 6 and not os.path.exists(text)  # noqa: PTH110 (never raises)
    if not (isinstance(value, str) and _VAGUE_NAME.search(name)):
        return False
    shortest = 16 if name.lower().endswith(("_key", "_token")) else 8
    if len(value) < shortest or not re.fullmatch(r"[\w.~+/=:!@#%^&*-]+", value, re.ASCII):
        return False
    return not (_PLAIN_NAME.fullmatch(value) or os.path.exists(value))  # noqa: PTH110


def _is_distinctive(secret: str) -> bool:
    """A password such as `postgres` is also a word, which ordinary text must keep."""
    return len(secret) >= 6 and not re.fullmatch(r"[a-z]{1,15}|\d{1,7}", secret)


def _secrets_in(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, name)
    elif _is_secret(name, value):
        yield str(value).removeprefix("Bearer ")
    elif isinstance(value, str) and not re.search(r"\s", value):  # An address, not a prompt.
        for pattern in _PATTERNS:
            yield from (found["secret"] for found in pattern.finditer(value))
