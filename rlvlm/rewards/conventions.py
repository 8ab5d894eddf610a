"""Calls a reward function the way its own trainer would, and reads what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

CONVENTIONS = ("native", "trl", "trl_chat", "verl", "verl_batch", "easyr1", "easyr1_single")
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

    def select(self, indices: list[int]) -> "RewardRequest":
        ids = [self.completion_ids[i] for i in indices]
        return replace(self, completions=[self.completions[i] for i in indices], completion_ids=ids)


def is_builtin(function: Callable[..., Any]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("rlvlm.rewards.")


def call(
    function: Callable[..., Any],
    convention: str,
    kwargs: dict[str, Any],
    group: RewardRequest,
    loop: asyncio.AbstractEventLoop,
) -> list[Result]:
    """`loop` runs only for async functions, so a plain one is free to start its own."""
    outputs = [
        function(*args, **{**_accepted(function, named), **kwargs})
        for args, named in _arguments(function, convention, group)
    ]
    if any(inspect.isawaitable(output) for output in outputs):
        outputs = loop.run_until_complete(asyncio.gather(*outputs, return_exceptions=True))
        for output in outputs:
            if isinstance(output, BaseException):
                raise output
    if convention not in ONE_AT_A_TIME:
        outputs = _one_per_completion(outputs[0], len(group.completions))
    main_keys = ("overall", "score") if convention.startswith("easyr1") else ("score", "overall")
    return [_result(output, main_keys) for output in outputs]


def _arguments(
    function: Callable[..., Any], convention: str, group: RewardRequest
) -> list[tuple[tuple, dict[str, Any]]]:
    """The positional and the named arguments of each call."""
    columns, count = group.columns, len(group.completions)
    sizes = {key: columns[key] for key in ("image_sizes", "model_image_sizes") if key in columns}
    answer = columns.get("answer")
    if convention.startswith("easyr1"):
        inputs = [
            {"response": text, "response_length": len(ids), "ground_truth": answer, **sizes}
            for text, ids in zip(group.completions, group.completion_ids, strict=True)
        ]
        return [((inputs,), {})] if convention == "easyr1" else [((one,), {}) for one in inputs]
    if convention.startswith("verl"):
        extra_info = columns.get("extra_info") or {}
        calls = [
            {
                "data_source": columns.get("data_source"),
                "solution_str": text,
                "ground_truth": answer,
                "extra_info": sizes | extra_info if isinstance(extra_info, dict) else extra_info,
            }
            for text in group.completions
        ]
        if convention == "verl":
            return [((), named) for named in calls]
        return [((), {f"{key}s": [named[key] for named in calls] for key in calls[0]})]

    named: dict[str, Any] = {key: [value] * count for key, value in columns.items()}
    named["completions"] = list(group.completions)
    named["completion_ids"] = [list(ids) for ids in group.completion_ids]
    if convention == "native":
        named["prompt"] = [group.prompt] * count
        by_name = "completions" in inspect.signature(function).parameters
        return [(() if by_name else (named.pop("completions"),), named)]
    prompt = group.prompt
    if convention == "trl_chat" or not isinstance(prompt, str):
        prompt = _trl_messages(prompt)
        named["completions"] = [[{"role": "assistant", "content": c}] for c in group.completions]
    named |= {"prompts": [prompt] * count, "log_extra": _ignore, "log_metric": _ignore}
    return [((), named)]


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


def _accepted(function: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
    if not named:
        return named
    parameters = inspect.signature(function).parameters.values()
    if is_builtin(function):
        # A built-in's options are keyword-only, and a column called `pattern` must not set one.
        names = {p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
    elif any(p.kind is p.VAR_KEYWORD for p in parameters):
        return named
    else:
        names = {p.name for p in parameters}
    return {key: value for key, value in named.items() if key in names}


def _one_per_completion(output: Any, count: int) -> list[Any]:
    output = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(output, list | tuple):
        raise TypeError(f"it returned {output!r:.60}, not a list with a score per completion")
    if len(output) != count:
        raise ValueError(f"it returned {len(output)} scores for {count} completions")
    return list(output)


def _result(output: Any, main_keys: tuple[str, ...]) -> Result:
    extras = {}
    if isinstance(output, Mapping):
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
