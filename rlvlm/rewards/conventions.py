"""Calls a reward function the way its own trainer would."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from rlvlm.plugins.calling import ending_forks
from rlvlm.plugins.signatures import parameters_of, takes_any
from rlvlm.rewards import peers
from rlvlm.rewards.extras import (
    LISTS,
    OBJECTS,
    Log,
    Pictures,
    Server,
    StepInfo,
    extras_for,
    wanted_by,
)
from rlvlm.rewards.results import Failure, Result, one_per_completion, read_result

#: What functions that verl calls by position name the completion.
TEXT_NAMES = (
    *("solution_str", "predict_str", "model_output", "llm_output", "output"),
    *("completion", "response", "prediction"),
)
_ANSWER_NAMES = ("test_cases", "answer", "gt", "gold", "label", "reference", "target")
#: These call the function once per completion, and the others once per group.
ONE_AT_A_TIME = ("verl", "easyr1_single")
#: Makes a message of its fields.
MakeMessage = Callable[..., dict]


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
    #: Each one's last turn without its calls, and the start that the template gave that turn.
    last_turns: Sequence[str] = ()
    last_turn_prefixes: Sequence[str] = ()
    #: Only if a function asks for them: the prompt's turns as the model got them, and its media.
    turns: Sequence[dict] = ()
    pictures: Pictures | None = None
    step_info: StepInfo = StepInfo()
    #: By the name of the reward.
    servers: dict[str, Server] = field(default_factory=dict)

    def conversations(self) -> list[list[dict]]:
        """For each completion, the prompt's turns and then the episode's."""
        turns = [*self.turns] or _trl_messages(self.prompt)
        prompts = [_opened(turns, text) for text in self.openings or [""] * len(self.completions)]
        return [[*prompt, *reply] for prompt, reply in zip(prompts, self.replies(), strict=True)]

    def replies(self) -> Sequence[list[dict]]:
        return self.messages or [[{"role": "assistant", "content": t}] for t in self.completions]

    def select(self, indices: list[int]) -> "RewardRequest":
        names: tuple[str, ...] = ("completions", "completion_ids", "messages")
        names += ("env_rewards", "environments", "openings", "last_turns", "last_turn_prefixes")
        given = {name: values for name in names if (values := getattr(self, name))}
        chosen: dict[str, Any] = {name: [given[name][i] for i in indices] for name in given}
        return replace(self, **chosen)


@dataclass
class StepRequest(RewardRequest):
    """Several groups for one call, with `reward.scope=step`. Its `row` is the first one's."""

    groups: Sequence[RewardRequest] = ()

    @classmethod
    def of(cls, groups: Sequence[RewardRequest]) -> "StepRequest":
        texts = [text for group in groups for text in group.completions]
        return cls(groups[0].row, "", texts, [], {}, step_info=groups[0].step_info, groups=groups)

    def select(self, indices: list[int]) -> "StepRequest":
        wanted, kept, start = set(indices), [], 0
        for group in self.groups:
            if chosen := [i for i in range(len(group.completions)) if start + i in wanted]:
                kept.append(group.select(chosen))
            start += len(group.completions)
        return StepRequest.of(kept)


class _Arguments(NamedTuple):
    """Of one call."""

    named: dict[str, Any]
    positional: tuple[Any, ...] = ()


def is_builtin(function: Callable[..., Any]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("rlvlm.rewards.")


def _constants(function: Callable[..., Any]) -> tuple[Any, ...]:
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)
    return getattr(code, "co_consts", ())


class Caller:
    """A function and its options."""

    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.function, self.kwargs = function, kwargs
        self._parameters = parameters = parameters_of(function)
        plain = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        #: Those of `extras` that it names.
        self.wanted = wanted_by(parameters, _constants(function)) - kwargs.keys()
        given = {*kwargs, *self.wanted}
        self._required = [p.name for p in plain if p.default is p.empty and p.name not in given]
        self._accepted = None if takes_any(parameters) else set(parameters)
        if is_builtin(function):
            # A built-in's options are keyword-only, and a column called `pattern` must not set one.
            self._accepted = {p.name for p in plain}

    def call(
        self,
        convention: str,
        group: RewardRequest,
        loop: asyncio.AbstractEventLoop,
        make_message: MakeMessage = dict,
    ) -> list[Result | Failure]:
        """`loop` runs only for async functions, so a plain one is free to start its own."""
        outputs = self._outputs(convention, group, make_message, log := Log(len(group.completions)))
        if any(inspect.isawaitable(output) for output in outputs):
            outputs = loop.run_until_complete(_awaited(outputs))
        return _results(outputs, convention, log)

    async def call_async(self, convention: str, group: RewardRequest) -> list[Result | Failure]:
        outputs = self._outputs(convention, group, dict, log := Log(len(group.completions)))
        return _results(await _awaited(outputs), convention, log)

    def _outputs(
        self, convention: str, group: RewardRequest, make_message: MakeMessage, log: Log
    ) -> list[Any]:
        """What the function gives for the request, or for each completion."""
        if not isinstance(group, StepRequest):
            return [*map(self._apply, self._calls(convention, group, make_message, log))]
        parts = (replace(part, step_info=group.step_info) for part in group.groups)
        calls = [self._calls(convention, part, make_message, log)[0] for part in parts]
        return [self._apply(_joined(calls, [len(part.completions) for part in group.groups]))]

    def _calls(
        self, convention: str, group: RewardRequest, make_message: MakeMessage, log: Log
    ) -> list[_Arguments]:
        wanted = self.wanted | ({*OBJECTS} if convention.startswith("trl") else set())
        wanted |= {"trainer_state"} if convention == "ms_swift" else set()
        wanted |= {"environments"} if any(group.environments) and "trl" in convention else set()
        extras = extras_for(wanted, group, log)
        if not convention.startswith(("easyr1", "verl")):
            named = self._columns(convention, group, make_message)
            if convention == "ms_swift" or peers.is_orm(self.function):  # It has its own form.
                extras.pop("messages", None)
            by_name = "completions" in self._parameters or convention.startswith("trl")
            if not by_name:  # Its first parameter is the completions, whatever its name.
                extras.pop(next(iter(self._parameters), ""), None)
            named |= extras
            first = () if by_name else (named.pop("completions"),)
            return [_Arguments(named, first)]
        count = len(group.completions)
        extras |= {name: [group.columns[name]] * count for name in wanted - extras.keys()}
        each = [extras]
        if convention in ONE_AT_A_TIME:
            each = [{k: v[i] if k in LISTS else v for k, v in extras.items()} for i in range(count)]
        if convention.startswith("verl"):
            calls = zip(self._verl_arguments(convention, group), each, strict=True)
            return [_Arguments(named | columns_of_one) for named, columns_of_one in calls]
        inputs = _easyr1_inputs(group)
        batches = zip([inputs] if convention == "easyr1" else inputs, each, strict=True)
        return [_Arguments(columns_of_one, (batch,)) for batch, columns_of_one in batches]

    def _apply(self, arguments: _Arguments) -> Any:
        named, args = arguments
        if self._accepted is not None:
            named = {key: value for key, value in named.items() if key in self._accepted}
        with ending_forks():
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
        self, convention: str, group: RewardRequest, make_message: MakeMessage
    ) -> dict[str, Any]:
        columns, prompt, count = group.columns, group.prompt, len(group.completions)
        if convention == "trl_chat":
            columns = peers.vlm_r1_columns(self.function, group) | columns
        named: dict[str, Any] = {key: [value] * count for key, value in columns.items()}
        last = {"last_turn": group.last_turns, "last_turn_prefix": group.last_turn_prefixes}
        for name, values in last.items():
            if is_builtin(self.function):  # It must not grade a column that has this name.
                named.pop(name, None)
            if values:
                named.setdefault(name, list(values))
        named["completions"] = list(group.completions)
        named["completion_ids"] = [list(ids) for ids in group.completion_ids]
        prompts = [_opened(prompt, text) for text in group.openings] or [prompt] * count
        if not convention.startswith("trl"):
            named["prompt"] = prompts
            if convention == "ms_swift" or peers.is_orm(self.function):
                named |= peers.ms_swift_columns(named, _trl_messages(prompt), group)
            if convention == "ms_swift":
                named = peers.ms_swift_gaps(named) | named
            return named
        if convention == "trl_chat":
            named.setdefault("prompt", [prompt] * count)
        # In TRL, a prompt that only `reset` supplies is a chat.
        if (
            convention == "trl_chat"
            or not isinstance(prompt, str)
            or (not prompt and group.messages)
        ):
            prompts = [_trl_messages(turns) for turns in prompts]
            named["completions"] = [
                [make_message(**turn) for turn in reply] for reply in group.replies()
            ]
        return named | {"prompts": prompts}


def _joined(calls: list[_Arguments], counts: list[int]) -> _Arguments:
    """Several groups' calls as one. Each list has an item for each completion, or gets None."""
    named = {key: value for call in calls for key, value in call.named.items()}
    for key in [key for key, value in named.items() if isinstance(value, list)]:
        lists = (call.named.get(key, [None] * n) for call, n in zip(calls, counts, strict=True))
        named[key] = [*chain.from_iterable(lists)]
    positional = zip(*(call.positional for call in calls), strict=True)
    return _Arguments(named, tuple([*chain.from_iterable(lists)] for lists in positional))


async def _awaited(outputs: list[Any]) -> list[Any]:
    """A lone call runs in this task, so that it starts from the seed that was just set."""
    if len(outputs) == 1:
        return [await outputs[0]]
    results = await asyncio.gather(*outputs, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _results(outputs: list[Any], convention: str, log: Log) -> list[Result | Failure]:
    if convention not in ONE_AT_A_TIME:
        outputs = one_per_completion(outputs[0], log.count)
    results: list[Result | Failure] = []
    metrics = dict(log.metrics)
    for index, output in enumerate(outputs):
        result = read_result(output, convention)
        if isinstance(result, Failure):
            results.append(replace(result, extra=log.extra(index)))
        else:
            results.append(result._replace(metrics=metrics, extra=log.extra(index)))
            metrics = {}  # They are the call's, and go with its first score.
    return results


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
