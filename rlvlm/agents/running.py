"""In an agent's process: runs the user's function or program, for one episode."""

import asyncio
import base64
import faulthandler
import inspect
import io
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from types import FrameType
from typing import IO, Any

import orjson
from PIL import Image

from rlvlm.agents.calls import MODEL, Outcome
from rlvlm.data.media.images import load_image
from rlvlm.data.rows import Row
from rlvlm.env.generators import Generators
from rlvlm.env.loading import Plugin
from rlvlm.env.row_arguments import problem_seed, row_arguments
from rlvlm.errors import UserError
from rlvlm.plugins import files
from rlvlm.plugins.calling import Stop, run_user_code, user_loop
from rlvlm.plugins.signatures import parameters_of, takes_any
from rlvlm.plugins.sources import file_path
from rlvlm.seeds import derive_seed
from rlvlm.settings.data import DataSettings

TAIL_BYTES = 16_000
_NUMBER = re.compile(r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)


@dataclass
class Access:
    """How an agent reaches the policy."""

    base_url: str
    api_key: str
    model: str = MODEL

    def export(self) -> None:
        # LangChain and LiteLLM prefer OPENAI_API_BASE, which may name the user's other server.
        os.environ["OPENAI_BASE_URL"] = os.environ["OPENAI_API_BASE"] = self.base_url
        os.environ["OPENAI_API_KEY"] = self.api_key
        # The Agents SDK would upload each conversation to OpenAI, with this key.
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        # A proxy couldn't reach this node's loopback, and must not see the key.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
        if not {"*", "127.0.0.1"} & {*direct.split(",")}:
            direct = f"{direct},127.0.0.1".lstrip(",")
        os.environ.update(no_proxy=direct, NO_PROXY=direct)


@dataclass
class Task:
    """One episode's."""

    row: Row
    #: The episode's own seed, for global generators, and its group's, for the problem.
    seed: int
    group_seed: int
    access: Access
    #: Where it leaves its traceback or its errors, even if it is killed.
    trace: Path


class FunctionAgent:
    def __init__(self, plugin: Plugin, settings: DataSettings, access: Access) -> None:
        """Imports the user's code, so that its libraries are loaded before any episode forks."""
        self._plugin, self._settings = plugin, settings
        if inspect.isclass(function := plugin.load()) or inspect.isasyncgenfunction(function):
            raise UserError("env.agent must be a function that plays a whole episode, and returns.")
        self._function: Callable[..., Any] | None = None
        if "openai" in sys.modules:
            _warm_up_openai(access)
        #: Those that the libraries have made, and those of the user's files once they have run.
        self._libraries_generators = self._generators = Generators()

    def run(self, task: Task) -> Outcome:
        task.access.export()
        self._libraries_generators.seed(derive_seed(task.seed, "libraries"))
        with task.trace.open("w", buffering=1, errors="replace") as trace, _tracing(trace):
            if not self._function:
                self._function, self._generators = self._imported_again(), Generators()
            self._generators.seed(task.seed)
            try:
                result = run_user_code(self._function, **self._arguments(self._function, task))
            except SystemExit as error:
                if error.code:
                    raise
                result = None
        return _outcome(result)

    def _imported_again(self) -> Callable[..., Any]:
        """A client that the user's files make at import must get this episode's key."""
        files.drop_modules()
        if not file_path(self._plugin.module):
            _drop_package(self._plugin.module)
        return self._plugin.load()

    def _arguments(self, function: Callable[..., Any], task: Task) -> dict[str, Any]:
        parameters = parameters_of(function)
        images = cache(lambda: [load_image(image, self._settings) for image in task.row.images])
        # One agent may play rows with images and without.
        no_images: dict[str, Any] = {"images": [], "image": None}
        given = {name: value for name, value in no_images.items() if name in parameters}
        given |= row_arguments(parameters, task.row, task.group_seed, images)
        access = vars(task.access).items()
        given |= {name: v for name, v in access if name in parameters or takes_any(parameters)}
        return {name: value for name, value in given.items() if name not in self._plugin.kwargs}


class CommandAgent:
    def __init__(self, command: list[str], settings: DataSettings) -> None:
        if not shutil.which(command[0]):
            raise UserError(
                f"env.command: there is no program {command[0]!r}. Give the program and each of "
                "its arguments as an item of the list, as in [node,agent.js]."
            )
        self._command, self._settings = command, settings

    def run(self, task: Task) -> Outcome:
        task.access.export()
        with TemporaryFile() as row, TemporaryFile() as output, task.trace.open("a+b") as errors:
            row.write(self._row_json(task))
            row.seek(0)
            program = subprocess.Popen(self._command, stdin=row, stdout=output, stderr=errors)
            try:
                status = program.wait()
            finally:
                printed, complained = tail(output), tail(errors)
                errors.write(f"\nIts output:\n{printed}".encode())
                errors.flush()
                program.terminate()  # If this process is being stopped, it too gets to clean up.
                program.wait()
        if status:
            lines = reversed(complained.splitlines())
            said = next((line for line in lines if "Error" in line), _last_line(complained))
            cause = f"it exited with code {status}: {said.strip():.200}".removesuffix(": ")
            return Outcome(failure=cause, causes=complained)
        sys.stderr.write(complained)
        last_line = _last_line(printed)
        return _outcome(float(last_line) if _NUMBER.fullmatch(last_line) else last_line)

    def _row_json(self, task: Task) -> bytes:
        row = task.row
        fields = row.columns | {"prompt": row.prompt}
        fields["seed"] = problem_seed(fields.get("seed"), task.group_seed)
        fields["images"] = [_data_url(load_image(image, self._settings)) for image in row.images]
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
        return orjson.dumps(fields, default=str, option=options)


def _drop_package(module: str) -> None:
    """Of an installed agent. If it has compiled code, which loads only once, just that module."""
    package = module.partition(".")[0]
    names = [name for name in sys.modules if name.partition(".")[0] == package]
    paths = (getattr(sys.modules[name], "__file__", None) for name in names)
    if package == "rlvlm" or any(path and not path.endswith(".py") for path in paths):
        names = [module]
    for name in names:
        sys.modules.pop(name, None)


def _warm_up_openai(access: Access) -> None:
    """Its client imports much on first use, which each episode would pay for in time and memory."""
    with suppress(Exception):  # The call is refused, since this key is no episode's.
        options = {"base_url": access.base_url, "api_key": access.api_key, "max_retries": 0}
        with sys.modules["openai"].OpenAI(**options) as client:
            client.chat.completions.create(model=MODEL, messages=[])


def tail(file: IO[bytes], size: int = TAIL_BYTES) -> str:
    file.seek(max(file.seek(0, io.SEEK_END) - size, 0))
    return file.read().decode(errors="replace")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def _data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _outcome(result: Any) -> Outcome:
    """Text is an agent's answer, and never its reward."""
    if result is None or isinstance(result, str):
        return Outcome(text=result and result[:60])
    if not hasattr(result, "__float__"):
        return Outcome(other_type=type(result).__name__)
    if not math.isfinite(reward := float(result)):
        return Outcome(failure=f"its reward is {reward}, not a finite number")
    return Outcome(reward)


@contextmanager
def _tracing(trace: IO[str]) -> Iterator[None]:
    """Writes where the agent was when it raised, crashed or was stopped."""
    faulthandler.enable(trace)
    faulthandler.register(signal.SIGTERM, trace, chain=True)  # Also if it hangs in compiled code.
    try:
        yield
    except Stop:
        for task in asyncio.all_tasks(user_loop()):
            frames = [(frame, frame.f_lineno) for frame in _awaiting(task.get_coro())]
            trace.writelines(
                ["\nA task was at:\n", *traceback.StackSummary.extract(frames).format()]
            )
        raise
    except BaseException:
        traceback.print_exc(file=trace)
        raise
    finally:
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.enable(sys.__stderr__ or trace)


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
