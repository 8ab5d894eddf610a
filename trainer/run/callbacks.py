"""The functions that a user wants called after every step and validation."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from rlvlm.errors import UserError
from rlvlm.plugins import load_function
from rlvlm.plugins.sending import label_of
from rlvlm.progress import Activity, doing
from rlvlm.settings import TrainerSettings

KEY = "trainer.callbacks"
#: Takes the session and the metrics.
Callback = Callable[[Any, dict[str, float]], object]


def name_callbacks(settings: TrainerSettings, given: Sequence[Callback | str] | None) -> None:
    """The settings then list those that came from Python, so that a resumed run can compare."""
    if given is not None:
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise UserError(f"callbacks is {given!r:.60}, but must be a list.")
        settings.callbacks = [*map(label_of, given)]


def load_callbacks(
    settings: TrainerSettings, given: Sequence[Callback | str] | None
) -> list[Callback]:
    entries = settings.callbacks if given is None else given
    callbacks = [load_function(e, KEY) if isinstance(e, str) else e for e in entries]
    for entry, callback in zip(entries, callbacks, strict=True):
        start = f"{KEY}: {label_of(entry)} must be a plain function of (session, metrics)"
        if inspect.iscoroutinefunction(callback) or inspect.isclass(callback):
            raise UserError(f"{start}, and neither async nor a class.")
        try:
            inspect.signature(callback).bind(None, None)
        except TypeError as error:
            raise UserError(f"{start}: {error}.") from None
    return callbacks


class CallbackRunner:
    """Sees to it that the callbacks get each step once, even if the run is stopped between."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._owed: dict[str, float] | None = None
        self.are_running = False
        #: Set by the session: itself, and what gives its `state`, pickled.
        self.session: Any = None
        self.pickled_state: Callable[[], bytes] = bytes

    @property
    def are_due(self) -> bool:
        return self._owed is not None

    def owe(self, metrics: dict[str, float]) -> None:
        if self._callbacks:
            self._owed = metrics

    def run(self) -> bytes | None:
        """Gives the session's state after them, or None if they were not due."""
        if self._owed is None or self.are_running:
            return None
        self.are_running = True
        try:
            with doing(Activity("callbacks", is_users=True)):
                for callback in self._callbacks:
                    callback(self.session, dict(self._owed))
        finally:
            self.are_running = False
        pickled = self.pickled_state()
        self._owed = None
        return pickled
