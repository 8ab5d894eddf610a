"""Detects a reward function's convention from its signature or, if that is ambiguous, bytecode."""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType
from typing import Any

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import CONVENTIONS

_TELLING_ARGUMENTS = {
    "solution_str": "verl",
    "solution_strs": "verl_batch",
    "reward_inputs": "easyr1",
    "reward_input": "easyr1_single",
}


def detect(function: Callable[..., Any], name: str) -> tuple[str, str]:
    """The convention, and the reason for it in words."""
    parameters = parameters_of(function)
    telling = [key for key in (*_TELLING_ARGUMENTS, "completions") if key in parameters]
    if len(telling) != 1:
        raise UserError(
            f"reward.conventions: can't tell how to call {name}({', '.join(parameters)}). Write it "
            f"as {name}(completions, **columns), or state one of {', '.join(CONVENTIONS)}."
        )
    if telling != ["completions"]:
        return _TELLING_ARGUMENTS[telling[0]], f"it takes {telling[0]}"

    # Native functions want strings and TRL's may want message lists, under the same signature.
    annotation = str(parameters["completions"].annotation).lower()
    if re.fullmatch(r"[\w.]*(list|sequence)\[str\]", annotation):
        if "prompts" in parameters:
            return "trl", "it takes prompts"
        return "native", "completions is a list[str]"
    if re.match(r"[\w.]*list\[[\w.]*list\[[\w.]*dict", annotation):
        return "trl_chat", "completions is a list of message lists"
    keys = list(_keys_before_content(function, set()))
    if "prompt" not in parameters and (0 in keys or -1 in keys):
        return "trl_chat", 'it reads [0]["content"]'
    if "prompts" in parameters:
        return "trl", "it takes prompts"
    if keys and "prompt" not in parameters:
        raise UserError(
            f"reward.conventions: can't tell whether {name} wants completions as strings or as "
            "message lists. State native for strings, or trl_chat for message lists."
        )
    return "native", "it takes completions"


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # Compiled functions may have no signature.
        return {}


def _keys_before_content(function: Any, seen: set[CodeType]) -> Iterator[Any]:
    """Yields `k` for each `[k]["content"]` in the function or its helpers; None if there is no `k`.

    Skips reads from a variable named like a prompt, and nested fields such as `x["a"]["content"]`.
    """
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    if not hasattr(function, "__code__"):
        function = type(function).__call__
    if not hasattr(function, "__code__") or function.__code__ in seen:
        return
    seen.add(function.__code__)
    outer = inspect.getclosurevars(function).nonlocals
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        steps = list(dis.get_instructions(code))
        for i, step in enumerate(steps):
            if step.opname == "LOAD_CONST" and step.argval == "content":
                keys, variable = _subscripts_before(steps, i)
                if "prompt" not in variable and not any(isinstance(key, str) for key in keys):
                    yield keys[0] if keys else None
        for helper in (*map(function.__globals__.get, code.co_names), *outer.values()):
            if inspect.isfunction(helper) and helper.__module__ == function.__module__:
                yield from _keys_before_content(helper, seen)


def _subscripts_before(steps: list[dis.Instruction], i: int) -> tuple[list[Any], str]:
    """The keys and variable before step `i`: `x["a"][0]["content"]` gives `[0, "a"]` and "x"."""
    keys = []
    while steps[i - 1].opname == "BINARY_SUBSCR" and steps[i - 2].opname == "LOAD_CONST":
        i -= 2
        keys.append(steps[i].argval)
    return keys, str(steps[i - 1].argval)
