"""cloudpickle 3.1.3 drops file names from code, and a reward's errors need its file:line."""

import marshal
from types import CodeType
from typing import Any

import cloudpickle


class FileNamePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)
