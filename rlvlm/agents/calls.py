"""What passes between the endpoint and the driver. None of it holds pixels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlvlm.redaction import redact
from rlvlm.settings.data import DataSettings

#: Its `content` is a list of texts and images, which reach the driver as `StoredImage`s. Its calls'
#: arguments are parsed.
Message = dict[str, Any]

#: What the model is called. Libraries would read a provider or a known model into its real name.
MODEL = "policy"
#: Pickling and chat templates would run out of stack on far deeper values.
DEEPEST_JSON = 64
#: The codes of the errors that mean that an episode has reached one of the run's limits.
CONTEXT_TOO_LONG, TOO_MANY_CALLS = "context_length_exceeded", "max_turns_exceeded"


@dataclass
class EndpointSetup:
    most_request_mb: float
    data: DataSettings
    image_folder: Path
    #: What an agent's module gets as its key while no episode has begun. It can only list models.
    import_key: str


@dataclass
class ChatCall:
    """One request for a reply."""

    messages: list[Message]
    #: What the chat template gets beside the messages: `tools`, `enable_thinking` and so on.
    template_options: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    #: The most `tool_calls` that the reply may have. None is any number.
    most_tool_calls: int | None = None
    #: The sampling parameters that it set. The run's own are used in their place.
    sampling: dict[str, Any] = field(default_factory=dict)
    #: Its place among the episode's calls. A retry has the number of the call that it repeats.
    number: int = 0


@dataclass
class Reply:
    """A sampled turn, in the parts that Chat Completions has."""

    content: str
    reasoning: str = ""
    #: Each has a `name` and `arguments`.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def as_message(self) -> Message:
        """As the endpoint reads it when an agent sends it back unchanged."""
        message: Message = {"role": "assistant", "content": [self.content] if self.content else []}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [{"type": "function", "function": c} for c in self.tool_calls]
        return message


class Refusal(Exception):
    """A call that gets an error in place of a reply."""

    def __init__(
        self, message: str, param: str | None = None, code: str = "invalid_value", status: int = 400
    ) -> None:
        self.message, self.param, self.code, self.status = redact(message), param, code, status
        super().__init__(self.message, param, code, status)

    def __str__(self) -> str:
        return self.message

    @property
    def is_limit(self) -> bool:
        return self.code in (CONTEXT_TOO_LONG, TOO_MANY_CALLS)


@dataclass
class Traffic:
    """What the endpoint saw of one episode."""

    #: The numbers of the calls whose reply the agent received.
    delivered: set[int] = field(default_factory=set)
    refused_calls: int = 0
    #: The first refusal with each code.
    refusals: dict[str, Refusal] = field(default_factory=dict)
    #: That of the agent's last call, if it was refused.
    last_refusal: Refusal | None = None
    #: Whether that came too late for a status, so that the agent saw only a broken response.
    was_cut_off: bool = False


@dataclass
class Outcome:
    """How an agent's function or program ended."""

    reward: float | None = None
    failure: str | None = None
    timed_out: bool = False
    #: The text of the errors that led to the one that ended it. For a program, all that it wrote.
    causes: str = ""
    #: Its traceback, or the end of its output, if it failed.
    trace: str = ""
    #: What it gave, or printed last, in place of a number. Anything but text is named by its type.
    text: str | None = None
    other_type: str | None = None


def is_too_deep(value: Any, levels: int = DEEPEST_JSON) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(is_too_deep(item, levels - 1) for item in items)
