"""Stands in for two of rlvlm's dependencies where only torch and transformers are installed."""

import sys
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any


class _Batch(dict):
    def __init__(self, fields: dict[str, Any], batch_size: Any = None) -> None:
        super().__init__(fields)

    def exclude(self, *names: str) -> "_Batch":
        return _Batch({name: value for name, value in self.items() if name not in names})


class _Stack:
    def __init__(self, *items: Any) -> None:
        self.tensordicts = items


_STAND_INS: dict[str, dict[str, Any]] = {
    # The engines use only its dict-like methods.
    "tensordict": {
        "TensorDict": _Batch,
        "NonTensorStack": _Stack,
        "NonTensorData": lambda data: SimpleNamespace(data=data),
    },
    # The settings import the grader, which is never called here.
    "num2words": {"num2words": str},
}
for _name, _contents in _STAND_INS.items():
    if find_spec(_name) is None:
        vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_contents)
