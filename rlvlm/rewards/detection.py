"""Detects a reward function's convention from its signature."""

import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from rlvlm.errors import UserError
from rlvlm.plugins.signatures import parameters_of
from rlvlm.rewards.conventions import TEXT_NAMES
from rlvlm.settings.reward import CONVENTIONS

_TELLING_ARGUMENTS = {
    "solution_str": "verl",
    "solution_strs": "verl_batch",
    "reward_inputs": "easyr1",
    "reward_input": "easyr1_single",
    "infer_requests": "ms_swift",
}


def detect(function: Callable[..., Any], name: str) -> tuple[str, str]:
    """The convention, and the reason for it in words.

    A function that wants message lists may have the signature of one that wants strings. Then this
    gives the convention for strings, and a `trial` tells the two apart.
    """
    parameters = parameters_of(function)
    telling = [key for key in (*_TELLING_ARGUMENTS, "completions") if key in parameters]
    if not telling and "environments" in parameters:
        return "trl", "it takes environments"
    if not telling and (found := _verl_by_position(parameters)):
        return found
    if len(telling) != 1:
        raise UserError(
            f"reward.conventions: can't tell how to call {name}({', '.join(parameters)}). Write it "
            f"as {name}(completions, **columns), or state one of {', '.join(CONVENTIONS)}."
        )
    if telling != ["completions"]:
        return _TELLING_ARGUMENTS[telling[0]], f"it takes {telling[0]}"
    if re.match(r"[\w.]*list\[[\w.]*list\[[\w.]*dict", _annotation(parameters["completions"])):
        return "trl_chat", "completions is a list of message lists"
    if "prompts" in parameters:
        return "trl", "it takes prompts"
    if _is_strings(parameters["completions"]):
        return "native", "completions is a list[str]"
    return "native", "it takes completions"


def declares_strings(function: Callable[..., Any]) -> bool:
    parameters = parameters_of(function)
    annotated = "completions" in parameters and _is_strings(parameters["completions"])
    return annotated or "prompt" in parameters


def _verl_by_position(parameters: dict[str, Parameter]) -> tuple[str, str] | None:
    known = ("data_source", "ground_truth", "test_cases", "extra_info")
    for name, parameter in parameters.items():
        if name.removesuffix("s") in known or name in known:
            continue
        if "ground_truths" in parameters and _is_strings(parameter):
            return "verl_batch", f"it takes {name} and ground_truths"
        is_text = name in TEXT_NAMES or name.endswith(("_str", "_text"))
        is_text |= parameter.annotation in (str, "str") or "data_source" in parameters
        for answer in ("ground_truth", "test_cases"):
            if is_text and answer in parameters and parameter.default is parameter.empty:
                return "verl", f"it takes {name} and {answer}"
    return None


def _annotation(parameter: Parameter) -> str:
    return str(parameter.annotation).lower()


def _is_strings(parameter: Parameter) -> bool:
    return bool(re.fullmatch(r"[\w.]*(list|sequence)\[str\]", _annotation(parameter)))
