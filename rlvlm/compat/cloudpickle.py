"""Sends functions that can't be imported by name to other processes."""

import io
import marshal
from multiprocessing.reduction import ForkingPickler
from types import CodeType, FunctionType
from typing import Any

import cloudpickle


class _FileNamePickler(cloudpickle.Pickler):
    """cloudpickle 3.1.3 drops file names from code, and a reward's errors need its file:line."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    _FileNamePickler(pickled := io.BytesIO()).dump(value)
    return pickled.getvalue()


def let_pools_send_copies() -> None:
    """multiprocessing sends functions and classes by name, but those that cloudpickle has copied
    from the user's script have none in this process."""

    def by_value(_: ForkingPickler, value: Any) -> Any:
        if not isinstance(value, FunctionType | type) or value.__module__ == "builtins":
            return NotImplemented
        if cloudpickle.cloudpickle._should_pickle_by_reference(value):
            return NotImplemented
        return cloudpickle.loads, (dumps(value),)

    ForkingPickler.reducer_override = by_value  # type: ignore[method-assign, assignment]
