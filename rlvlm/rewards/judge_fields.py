"""The fields of a judge's request that some servers need and others refuse."""

from typing import Any

from rlvlm.rewards.judge_settings import USUAL_MAX_TOKENS, JudgeSettings

# The score has no bounds here: a server would turn a judge's 8 of 10 into some number within them.
_SCHEMA = {
    "type": "object",
    "properties": {"reasoning": {"type": "string"}, "score": {"type": "number"}},
    "required": ["reasoning", "score"],
    "additionalProperties": False,
}
_RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "verdict", "strict": True, "schema": _SCHEMA},
}
#: With one of these in `extra_body`, the user has chosen the reply's form.
_OWN_FORMS = ("response_format", "structured_outputs", "guided_", "grammar", "json_schema", "regex")
#: A shorter reply has no room for JSON.
_FEWEST_TOKENS_FOR_JSON = 64
#: Replaces the default limit for a model whose hidden reasoning counts towards it.
_REASONING_TOKENS = 16384


class Fields:
    """Starts with what most servers take, and learns what this one refuses.

    `max_tokens` comes first because transformers' server ignores `max_completion_tokens`.
    """

    def __init__(self, settings: JudgeSettings, key: str) -> None:
        self._settings, self._key = settings, key
        self._max_tokens = settings.max_tokens
        self._refused: set[str] = set()
        self.have_worked = False
        body = settings.extra_body
        limit = body.get("max_completion_tokens") or body.get("max_tokens") or settings.max_tokens
        has_room = not isinstance(limit, int) or limit >= _FEWEST_TOKENS_FOR_JSON
        has_own_form = any(name.startswith(_OWN_FORMS) for name in body)
        self.asks_for_json = settings.structured and has_room and not has_own_form

    def optional(self, as_json: bool, refused_now: set[str]) -> dict[str, Any]:
        """For one request, which has already been refused for the fields `refused_now`."""
        refused, body = self._refused | refused_now, self._settings.extra_body
        fields: dict[str, Any] = {"temperature": self._settings.temperature}
        if not body.keys() & {"max_tokens", "max_completion_tokens"}:
            name = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
            fields[name] = self._max_tokens
        if as_json:
            fields["response_format"] = _RESPONSE_FORMAT
        left_out = refused | body.keys()
        return {k: value for k, value in fields.items() if value is not None and k not in left_out}

    def worked_without(self, refused: set[str]) -> None:
        """Only an answer proves that those fields were the trouble."""
        if "temperature" in refused - self._refused:
            print(f"The server refuses {self._key}.temperature, so the judge samples at its own.")
        self._refused |= refused
        self.have_worked = True

    def make_room_for_reasoning(self) -> bool:
        """After a reply that ended before its first word. Gives whether to ask again."""
        if "max_tokens" not in self._refused or self._settings.max_tokens != USUAL_MAX_TOKENS:
            return False
        self._max_tokens = _REASONING_TOKENS
        return True
