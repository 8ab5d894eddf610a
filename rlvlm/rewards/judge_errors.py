"""What an error from a judge's server means. Servers agree on little, so this reads its text."""

import json
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

_BAD_REQUEST = (400, 413, 422)
_TOO_LONG = re.compile(
    r"context[ _](?:length|window|size)|maximum model length|(?:prompt|input) is too long"
    r"|request too large|too many (?:input )?tokens in",
    re.IGNORECASE,
)
_FILTERED = re.compile(
    r"content[ _](?:filter|policy|management)|moderation|flagged|invalid_prompt", re.IGNORECASE
)
_UNPAID = re.compile(r"insufficient_quota|credit balance|insufficient (?:balance|credit)", re.I)
#: How servers speak of each field that a request can do without.
_FIELD_NAMES = {
    "response_format": r"response[_ ]format|json[_ ]schema|structured[_ ]output|guided[_ ]|grammar",
    "max_tokens": r"max_tokens",
    "temperature": r"temperature",
}


@dataclass(frozen=True)
class ServerError:
    #: None if no response came.
    status: int | None
    text: str
    retry_after: float | None = None
    #: Whether the server has just answered the same request without the completion.
    is_up: bool = False

    @classmethod
    def of(cls, error: Any) -> "ServerError":
        """From an `openai.APIError`."""
        detail = error.body or error.__cause__ or error
        detail = json.dumps(detail, ensure_ascii=False) if isinstance(detail, dict) else detail
        text = f"{type(error).__name__}: {detail}"
        if (status := getattr(error, "status_code", None)) is None:
            return cls(None, text)
        return cls(status, text, _retry_after(error.response.headers))

    @property
    def is_about_the_text(self) -> bool:
        """The request was too long for the judge, or its filter refused it."""
        if self.status == 413:
            return True
        if self.status == 429:  # OpenAI's reply to one request that is over a minute's tokens.
            return "request too large" in self.text.lower()
        if self.status in (None, 401, 502, 503, 504):  # As in "The moderation service is down".
            return False
        return bool(_TOO_LONG.search(self.text) or _FILTERED.search(self.text))

    @property
    def blames_completion(self) -> bool:
        """Requests differ only in their text and pictures, so any bad one may be the policy's."""
        is_bad = self.status in _BAD_REQUEST and not _UNPAID.search(self.text)
        return is_bad or self.is_about_the_text or self.is_up

    @property
    def is_rate_limit(self) -> bool:
        is_busy = self.status in (429, 529) or (self.status == 503 and bool(self.retry_after))
        return is_busy and not (self.is_about_the_text or _UNPAID.search(self.text))

    @property
    def may_pass(self) -> bool:
        """Whether the same request could work a moment later."""
        if self.status is None:
            return True
        return (self.status in (408, 409) or self.status >= 500) and not self.is_about_the_text

    def refused_field(self, sent: Collection[str], has_answered: bool) -> str | None:
        """The one of the `sent` fields that the server doesn't take, if that is the error."""
        if self.status not in (400, 404, 422, 500, 501) or self.is_about_the_text:
            return None
        for name, pattern in _FIELD_NAMES.items():
            if name in sent and re.search(pattern, self.text, re.IGNORECASE):
                return name
        # Not every server says what it refuses, and fewest know this field.
        if self.status in (400, 422, 501) and "response_format" in sent and not has_answered:
            return "response_format"
        return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds. The header may be in those, in milliseconds, or a date."""
    seconds = 0.0
    with suppress(ValueError):
        if "retry-after-ms" in headers:
            seconds = float(headers["retry-after-ms"]) / 1000
        elif re.fullmatch(r"[\d.]+", value := headers.get("retry-after", "0").strip()):
            seconds = float(value)
        else:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
    return seconds if seconds > 0 else None
