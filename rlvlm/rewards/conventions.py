"""Calls a reward function the way its own trainer would, and reads what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rlvlm.env.snapshots import restored
from rlvlm.rewards import peers

CONVENTIONS = (
    *("native", "trl", "trl_chat", "verl", "verl_batch"),
    *("easyr1", "easyr1_single", "ms_swift"),
)
#: What functions that verl calls by position name the completion.
TEXT_NAMES = (
    *("solution_str", "predict_str", "model_output", "llm_output", "output"),
    *("completion", "response", "prediction"),
)
_ANSWER_NAMES = ("test_cases", "answer", "gt", "gold", "label", "reference", "target")
#: These call the function once per completion, and the others once per group.
ONE_AT_A_TIME = ("verl", "easyr1_single")

#: One completion's score, and the other numbers that came with it.
Result = tuple[float | None, dict[str, float | None]]


@dataclass
class RewardRequest:
    """One prompt and its completions. `columns` holds the row's other data, and `answer`."""

    row: int
    prompt: str | list[dict]
    completions: list[str]
    completion_ids: list[Sequence[int]]
    columns: dict[str, Any]
    #: The files of the row's images, if they are files.
    image_paths: Sequence[str] = ()
    #: Episodes only: the turns of each, its environment's reward, and a copy of that environment.
    messages: Sequence[list[dict]] = ()
    env_rewards: Sequence[float | None] = ()
    environments: Sequence[bytes | None] = ()
    #: The text that `reset` added to each one's prompt.
    openings: Sequence[str] = ()

    def select(self, indices: list[int]) -> "RewardRequest":
        names: tuple[str, ...] = ("completions", "completion_ids", "messages")
        names += ("env_rewards", "environments", "openings")
        own = {name: values for name in names if (values := getattr(self, name))}
        chosen: dict[str, Any] = {name: [own[name][i] for i in indices] for name in own}
        return replace(self, **chosen)


def is_builtin(function: Callable[..., Any]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("rlvlm.rewards.")


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # Compiled functions may have no signature.
        return {}


def takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def reads_environments(function: Callable[..., Any]) -> bool:
    """Whether it names TRL's `environments`, as a parameter or as a key of its `**kwargs`."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)
    return "environments" in (*parameters_of(function), *getattr(code, "co_consts", ()))


class Caller:
    """A function and its options."""

    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.function, self.kwargs = function, kwargs
        self._parameters = parameters = parameters_of(function)
        plain = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._required = [p.name for p in plain if p.default is p.empty and p.name not in kwargs]
        self._accepted = None if takes_any(parameters) else set(parameters)
        if is_builtin(function):
            # A built-in's options are keyword-only, and a column called `pattern` must not set one.
            self._accepted = {p.name for p in plain}

    def call(
        self,
        convention: str,
        group: RewardRequest,
        loop: asyncio.AbstractEventLoop,
        message: Callable[..., dict] = dict,
    ) -> list[Result]:
        """`loop` runs only for async functions, so a plain one is free to start its own."""
        if convention.startswith("easyr1"):
            inputs = _easyr1_inputs(group)
            batches = [inputs] if convention == "easyr1" else inputs
            outputs = [self.function(batch, **self.kwargs) for batch in batches]
        elif convention.startswith("verl"):
            outputs = [self._apply(named) for named in self._verl_arguments(convention, group)]
        else:
            named = self._columns(convention, group, message)
            by_name = "completions" in self._parameters or convention.startswith("trl")
            first = () if by_name else (named.pop("completions"),)
            outputs = [self._apply(named, *first)]
        if any(inspect.isawaitable(output) for output in outputs):
            outputs = loop.run_until_complete(asyncio.gather(*outputs, return_exceptions=True))
            for output in outputs:
                if isinstance(output, BaseException):
                    raise output
        if convention not in ONE_AT_A_TIME:
            outputs = _one_per_completion(outputs[0], len(group.completions))
        return [_result(output, convention) for output in outputs]

    def _apply(self, named: dict[str, Any], *args: Any) -> Any:
        if self._accepted is not None:
            named = {key: value for key, value in named.items() if key in self._accepted}
        return self.function(*args, **named | self.kwargs)

    def _verl_arguments(self, convention: str, group: RewardRequest) -> list[dict[str, Any]]:
        columns, extra = group.columns, group.columns.get("extra_info") or {}
        calls = [
            {
                "data_source": columns.get("data_source"),
                "solution_str": text,
                "ground_truth": columns.get("answer"),
                "extra_info": _added_columns(group) | extra if isinstance(extra, dict) else extra,
            }
            for text in group.completions
        ]
        plural = "s" * (convention == "verl_batch")
        if plural:
            calls = [{f"{key}s": [named[key] for named in calls] for key in calls[0]}]
        # verl gives its own functions these two by position, so they have other names for them.
        unnamed = [key + plural for key in ("solution_str", "ground_truth")]
        unnamed = [key for key in unnamed if key not in self._parameters]
        others = [name for name in self._required if name not in calls[0]]
        others.sort(key=lambda name: (name not in TEXT_NAMES, name not in _ANSWER_NAMES))
        if f"solution_str{plural}" in self._parameters:  # Then another name may be an option's.
            others = [name for name in others if name in _ANSWER_NAMES]
        for named in calls:
            named |= {name: named.pop(key) for name, key in zip(others, unnamed, strict=False)}
        return calls

    def _columns(
        self, convention: str, group: RewardRequest, message: Callable[..., dict]
    ) -> dict[str, Any]:
        columns, prompt, count = group.columns, group.prompt, len(group.completions)
        if convention == "trl_chat":
            columns = peers.vlm_r1_columns(self.function, group) | columns
        named: dict[str, Any] = {key: [value] * count for key, value in columns.items()}
        named["completions"] = list(group.completions)
        named["completion_ids"] = [list(ids) for ids in group.completion_ids]
        if any(group.environments):
            named["environments"] = [copy and restored(copy) for copy in group.environments]
        prompts = [_opened(prompt, text) for text in group.openings] or [prompt] * count
        if not convention.startswith("trl"):
            named["prompt"] = prompts
            if convention == "ms_swift" or peers.is_orm(self.function):
                named |= peers.ms_swift_columns(named, _trl_messages(prompt), group.row)
            if convention == "ms_swift":
                named = peers.ms_swift_gaps(named) | named
            return named
        if convention == "trl_chat":
            named.setdefault("prompt", [prompt] * count)  # As before it was seen to read messages.
        # In TRL, a prompt that only `reset` supplies is a chat.
        if (
            convention == "trl_chat"
            or not isinstance(prompt, str)
            or (not prompt and group.messages)
        ):
            prompts = [_trl_messages(own) for own in prompts]
            single = ([{"role": "assistant", "content": text}] for text in group.completions)
            named["completions"] = [[message(**t) for t in own] for own in group.messages or single]
        return named | {"prompts": prompts, "log_extra": _ignore, "log_metric": _ignore}


def _opened(prompt: str | list[dict], text: str) -> str | list[dict]:
    if isinstance(prompt, str) or not text:
        return prompt + text if isinstance(prompt, str) else prompt
    last = len(prompt) - 1 - (prompt[-1]["role"] == "assistant")
    content = prompt[last]["content"]
    parts = isinstance(content, list)
    content = [*content, {"type": "text", "text": text}] if parts else f"{content}{text}"
    return [*prompt[:last], prompt[last] | {"content": content}, *prompt[last + 1 :]]


def _added_columns(group: RewardRequest) -> dict[str, Any]:
    keys = ("image_sizes", "model_image_sizes", "completion_prefix")
    return {key: group.columns[key] for key in keys if key in group.columns}


def _easyr1_inputs(group: RewardRequest) -> list[dict[str, Any]]:
    shared = {"ground_truth": group.columns.get("answer"), **_added_columns(group)}
    return [
        {"response": text, "response_length": len(ids), **shared}
        for text, ids in zip(group.completions, group.completion_ids, strict=True)
    ]


def _trl_messages(prompt: str | list[dict]) -> list[dict]:
    """In TRL, content is a string unless the prompt has media."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    contents = [message["content"] for message in prompt]
    if any(isinstance(c, str) or any(part["type"] != "text" for part in c) for c in contents):
        return prompt
    return [m | {"content": "".join(part["text"] for part in m["content"])} for m in prompt]


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for TRL's logging callbacks."""


def _one_per_completion(output: Any, count: int) -> list[Any]:
    output = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(output, list | tuple):
        raise TypeError(f"it returned {output!r:.60}, not a list with a score per completion")
    if len(output) != count:
        raise ValueError(f"it returned {len(output)} scores for {count} completions")
    return list(output)


def _result(output: Any, convention: str) -> Result:
    extras = {}
    if convention.startswith("verl") and isinstance(output, tuple | list) and output:
        output = output[0]  # The rest explains the score.
    if isinstance(output, Mapping):
        main_keys = ("overall", "score") if "easyr1" in convention else ("score", "overall")
        main = next((key for key in main_keys if key in output), None)
        if main is None:
            raise ValueError(f"it returned the keys {list(output)}, without '{main_keys[0]}'")
        extras = {str(k): _finite(v) for k, v in output.items() if k != main and _is_number(v)}
        output = output[main]
    if output is not None and not _is_number(output):
        raise TypeError(f"it returned {output!r:.60} as a score, not a number or None")
    return (None if output is None else _finite(output)), extras


def _is_number(value: Any) -> bool:
    """Python's numbers, and the scalars of numpy and torch."""
    scalar = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
    return scalar and not isinstance(value, str)


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
