"""In an environment process: the user's tools and environment, for one episode at a time."""

import inspect
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial, update_wrapper
from pathlib import Path
from typing import Any

from PIL import Image

from rlvlm.data.media.images import load_image
from rlvlm.data.media.zoom import zoom_on
from rlvlm.data.rows import Row
from rlvlm.env.catalogue import DEFAULT_ENV, Catalogue, EnvSpec
from rlvlm.env.context import ContextCall, Message, Pixels
from rlvlm.env.generators import Generators
from rlvlm.env.interface import Checked, DescribedTool, InvalidAction, ToolError, ToolLost
from rlvlm.env.loading import ZOOM, Code
from rlvlm.env.observations import Observation, as_observation, without_info
from rlvlm.env.row_arguments import row_arguments
from rlvlm.env.snapshots import snapshot
from rlvlm.env.stored_images import StoredImage
from rlvlm.errors import UserError
from rlvlm.plugins import load_function
from rlvlm.plugins.calling import Stop, run_user_code
from rlvlm.plugins.sending import name_of
from rlvlm.plugins.signatures import parameters_of
from rlvlm.redaction import redact
from rlvlm.settings.data import DataSettings

_NOT_TOOLS = ("reset", "step", "get_reward", "close", "context")
_ERROR_CHARACTERS = 300
#: Loaded only if it is used, since its SDK is an extra.
_MCP_SERVER = "rlvlm.env.mcp_tools:McpServer"


class EnvRunner:
    def __init__(self, code: Code, settings: DataSettings) -> None:
        """Imports the user's code."""
        zoom = zoom_on(lambda: self._images())  # Each `reset` rebinds `_images`.
        self._functions = [zoom if tool.source == ZOOM else tool.load() for tool in code.tools]
        self._factories = {name: factory.load() for name, factory in code.factories.items()}
        self._servers = [load_function(_MCP_SERVER, "env.tools")(place) for place in code.servers]
        self._settings, self._tools = settings, dict[str, Callable[..., Any]]()
        self._instance: Any = None
        #: Kept, so that no `__del__` runs on them.
        self._blanks: list[Any] = []
        #: The images that `context` has made in this episode, so that each is stored once.
        self._made_by_context: dict[Pixels, StoredImage] = {}
        self._generators = Generators()
        #: Loads the images of the current row.
        self._images: Callable[[], list[Image.Image]] = lambda: []

    def describe(self) -> Catalogue:
        """A class is only looked at, since no instance may be closed without a `reset`, or be
        left open. Any other factory has to be called, to see what it gives."""
        catalogue = {}
        for name in self._factories or [DEFAULT_ENV]:
            blank = _blank_instance(self._factories.get(name))
            self._bind_tools(self._make(name) if blank is None else blank)
            if isinstance(self._instance, Checked):
                run_user_code(self._instance.check)
            tools = [_schema(*pair) for pair in self._tools.items()]
            has_step = bool(self._method("step"))
            gives_reward = has_step or bool(self._method("get_reward"))
            has_context = bool(self._method("context"))
            stateful = bool(self._factories or self._servers)
            takes_seed = (
                "seed" in parameters_of(reset) if (reset := self._method("reset")) else False
            )
            catalogue[name] = EnvSpec(
                tools, stateful, has_step, gives_reward, has_context, takes_seed
            )
            if blank is None:
                with suppress(Exception):  # It may count on what `reset` opens.
                    self.close()
            else:
                self._blanks.append(blank)
                self._instance = None
                self.close()
        return catalogue

    def reset(self, name: str, row: Row, seed: int, group_seed: int) -> Observation:
        """Gives what `reset` adds to the prompt. `seed` is the episode's, for global generators."""
        self._generators.seed(seed)
        self._made_by_context.clear()
        self._images = cache(lambda: [load_image(image, self._settings) for image in row.images])
        self._bind_tools(self._make(name))
        if not (reset := self._method("reset")):
            return []
        given = row_arguments(parameters_of(reset), row, group_seed, self._images)
        if name != DEFAULT_ENV:
            given.pop("environment", None)
        return self._optional_observation(without_info(run_user_code(reset, **given)))

    def call_tool(
        self, name: str, arguments: dict[str, Any]
    ) -> tuple[Observation, BaseException | None]:
        """A tool's result, or else its error: as the model reads it, and as it was raised."""
        try:
            result = run_user_code(self._tools[name], **arguments)
            return as_observation(result, self._settings), None
        except (Stop, ToolLost):
            raise
        except ToolError as error:
            return as_observation(["Error:", *error.observation], self._settings), error
        except BaseException as error:  # Such as a sys.exit() in code that the tool ran.
            text = f"Error: {type(error).__name__}: {redact(str(error)):.{_ERROR_CHARACTERS}}"
            return as_observation(text, self._settings), error

    def step(self, text: str) -> tuple[Observation, float | None, bool, bool]:
        """The observation, the reward, whether the episode is over, and whether it is an error."""
        try:
            result = run_user_code(self._instance.step, text)
        except InvalidAction as error:
            shown = [f"Error: {error}", *self._optional_observation(error.observation)]
            return as_observation(shown, self._settings), _reward(error.reward), False, True
        if isinstance(result, tuple) and len(result) == 5:  # Gymnasium's, which ends in `info`.
            observation, reward, terminated, truncated, _ = result
            result = observation, reward, terminated or truncated
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(f"step gave {result!r:.60}, not (observation, reward, done)")
        return self._optional_observation(result[0]), _reward(result[1]), bool(result[2]), False

    def context(self, conversation: list[Message], image_folder: Path) -> list[int | Message]:
        call = ContextCall(self._images, self._settings, image_folder, self._made_by_context)
        return call(partial(run_user_code, self._instance.context), conversation)

    def demonstrate(self) -> str:
        """The reply that the environment's own script would give now."""
        if not (method := self._method("demonstrate")):
            raise UserError("env.factory has no method `demonstrate`, to give each turn's reply.")
        if not isinstance(reply := run_user_code(method), str):
            raise TypeError(f"demonstrate gave {reply!r:.60}, not text")
        return reply

    def get_reward(self, keep: bool) -> tuple[float | None, bytes | None]:
        """What `get_reward` gives, and with `keep` a copy of the environment."""
        method = self._method("get_reward")
        reward = _reward(run_user_code(method)) if method else None
        return reward, snapshot(self._instance) if keep else None

    def close(self) -> None:
        method, self._instance, self._tools = self._method("close"), None, {}
        self._images = lambda: []
        with ExitStack() as afterwards:
            for server in self._servers:
                afterwards.callback(server.disconnect)
            if method:
                run_user_code(method)

    def _make(self, name: str) -> Any:
        return run_user_code(self._factories[name]) if self._factories else None

    def _bind_tools(self, instance: Any) -> None:
        self._instance = instance
        tools = [(name_of(function), function) for function in self._functions]
        tools += [(tool.schema["name"], tool) for s in self._servers for tool in s.connect()]
        if self._factories and not self._method("step"):
            for name, _ in inspect.getmembers(type(self._instance), inspect.isfunction):
                if name == "check" and isinstance(instance, Checked):
                    continue
                if not (name.startswith("_") or (name in _NOT_TOOLS and self._method(name))):
                    tools.append((name, getattr(self._instance, name)))
        self._tools = dict(tools)
        if repeated := [name for name, count in Counter(n for n, _ in tools).items() if count > 1]:
            raise UserError(f"env.tools: two tools are called {repeated[0]}.")

    def _method(self, name: str) -> Any:
        """The environment's method of that name, or None.

        A `step` annotated `-> str`, or a `close` that needs arguments, is an ordinary tool instead.
        So is a `context` that describes its arguments as a tool does, unless that is `messages`.
        """
        if not callable(method := getattr(self._instance, name, None)):
            return None
        if name == "step" and getattr(method, "__annotations__", {}).get("return") in (str, "str"):
            return None
        named = (p for p in parameters_of(method).values() if p.kind is p.POSITIONAL_OR_KEYWORD)
        needed = [parameter.name for parameter in named if parameter.default is parameter.empty]
        if name == "context" and "messages" not in parameters_of(method):
            is_tool = "Args:" in (method.__doc__ or "") and not self._method("step")
            return method if len(needed) == 1 and not is_tool else None
        return None if name == "close" and needed else method

    def _optional_observation(self, value: Any) -> Observation:
        nothing = value is None or (isinstance(value, str | list | tuple) and not value)
        return [] if nothing else as_observation(value, self._settings)


def _blank_instance(factory: Any) -> Any:
    """An instance whose `__init__` has not run, or None if the class alone doesn't say enough."""
    kind = factory.func if isinstance(factory, partial) else factory
    if not isinstance(kind, type) or kind.__new__ is not object.__new__:
        return None
    if issubclass(kind, Checked):
        return None
    if hasattr(kind, "__getattr__"):  # A wrapper, whose methods are another object's.
        return None
    constructors = (getattr(base, "__init__", None) for base in kind.__mro__)
    named = {
        name for init in constructors if inspect.isfunction(init) for name in init.__code__.co_names
    }
    if any(name in named and not hasattr(kind, name) for name in _NOT_TOOLS):
        return None  # `__init__` may assign the method.
    inspect.signature(factory).bind()  # Raises if the class needs arguments.
    return object.__new__(kind)


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(function, DescribedTool):
        return {"type": "function", "function": function.schema}
    from transformers.utils import get_json_schema  # Here, so that only one process imports it.

    fixed = function.keywords if isinstance(function, partial) else {}
    try:
        schema = get_json_schema(_without(function, fixed) if fixed else function)
    except Exception as error:
        raise UserError(
            f"The tool {name} can't be described to the model: {error}. It needs type hints, and "
            "a docstring with an Args section. A method whose name starts with _ is no tool."
        ) from error
    schema["function"]["name"] = name
    return schema


def _without(function: Any, fixed: dict[str, Any]) -> Callable[..., Any]:
    """A partial as a function that lacks its fixed arguments, which the model has no say in."""
    bare: Any = update_wrapper(lambda: None, function.func)
    open_ones = [
        parameter for name, parameter in parameters_of(function).items() if name not in fixed
    ]
    bare.__signature__ = inspect.Signature(open_ones)
    bare.__annotations__ = {k: v for k, v in bare.__annotations__.items() if k not in fixed}
    return bare


def _reward(value: Any) -> float | None:
    if value is not None and (isinstance(value, str) or not math.isfinite(value)):
        raise ValueError(f"the reward is {value!r:.60}, not a finite number or None")
    return None if value is None else float(value)
