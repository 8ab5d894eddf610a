"""The `rlvlm` command."""

import gc
import importlib
import os
import signal
import sys
from importlib import resources
from types import ModuleType
from typing import NoReturn

from rlvlm.errors import DISK_FULL, TrainingError, UserError
from rlvlm.progress import doing
from rlvlm.trainer.inputs.composition import compose_jobs

# Each command, its module, and what it does.
COMMANDS = {
    "train": ("train", "Train a model"),
    "eval": ("evaluate", "Measure a model's accuracy and pass@k on data.val"),
    "check": ("check", "Check the settings, every row, the rewards and the engines"),
    "play": ("play", "Play one row in this process, where breakpoint() works, and print it"),
    "plan": ("plan", "Say whether a run fits its GPUs, with no GPU, weights or data"),
    "demonstrate": ("demonstrate", "Write data.train for SFT, with an environment's own script"),
    "export": ("export", "Turn a checkpoint into a transformers folder"),
    "report": ("report", "Write the report of a run, or overlay several"),
}
# These take paths instead of settings.
PATH_COMMANDS = ("export", "report")


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return
    if command not in COMMANDS:
        _exit(2, f"There is no command '{command}'.\n\n{_usage()}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if command == "plan":  # Before torch looks for GPUs, which a running job may be using.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A shell starts background jobs deaf to SIGINT, which would leave no clean way to stop one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    module = f"rlvlm.trainer.commands.{COMMANDS[command][0]}"
    try:
        if command in PATH_COMMANDS:
            _imported(module).main(arguments)
            return
        jobs, sweeping = compose_jobs(arguments, takes_run=command in ("eval", "play"))
        # The module is imported once the settings hold, since torch takes seconds to load.
        if sweeping and command == "train":
            _imported(module).sweep(jobs)
        else:
            for settings in jobs:
                _imported(module).run(settings)
    except UserError as error:
        _exit(2, str(error))
    except TrainingError as error:
        _exit(1, str(error))
    except OSError as error:
        if error.filename is None and error.errno not in DISK_FULL:
            raise
        _exit(1, f"{error.filename or 'A file'} can't be used: {error.strerror}.")
    except KeyboardInterrupt:
        _exit(130, "Interrupted.")


def _imported(module: str) -> ModuleType:
    """Imports with garbage collection off, then exempts those objects from it, for speed."""
    if module in sys.modules:  # A sweep's next job, whose leftovers must stay collectable.
        return sys.modules[module]
    gc.disable()
    try:
        with doing("importing libraries"):
            return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _usage() -> str:
    files = (resources.files("rlvlm.configs") / "recipe").iterdir()
    recipes = sorted(file.name.removesuffix(".yaml") for file in files)
    return "\n".join(
        [
            "Usage: rlvlm train|eval|check|play|plan [recipe=NAME] [KEY=VALUE ...] [Hydra's flags]",
            "       rlvlm eval|play run=RUN [KEY=VALUE ...]",
            "       rlvlm demonstrate [recipe=NAME] [KEY=VALUE ...]",
            "       rlvlm export CHECKPOINT DESTINATION",
            "       rlvlm report RUN... [--output FILE]\n\nCommands:",
            *(f"  {name:<13}{about}" for name, (_, about) in COMMANDS.items()),
            "\nRecipes:",
            *(f"  {name}" for name in recipes),
            "\n`rlvlm train --cfg job` prints every setting.",
        ]
    )


def _exit(status: int, message: str) -> NoReturn:
    print(f"rlvlm: {message}", file=sys.stderr)
    sys.exit(status)
