"""Counts where the host would wait for a GPU, which then has no work queued when it goes on."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

#: A wait is put down to the innermost call outside these.
MACHINERY = (Path(torch.__file__).parent, Path(__file__).parent)


class Wait(NamedTuple):
    in_layer: bool
    #: The function that waits, or in a backward pass the operator.
    place: str


class Waits:
    def __init__(self) -> None:
        self.counts = Counter[Wait]()
        #: For each call of a layer, the numbers that autograd gave its operators.
        self._numbers: list[range] = []
        self._entered_at: int | None = None

    def watch(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            layer.register_forward_pre_hook(self._enter)
            layer.register_forward_hook(self._leave)

    def note(self) -> None:
        node, in_layer = torch._C._current_autograd_node(), self._entered_at is not None
        if node is not None:
            in_layer = any(node._sequence_nr() in numbers for numbers in self._numbers)
        # A recomputation is the only part of a backward pass that has gradients on.
        is_operator = node is not None and not torch.is_grad_enabled()
        self.counts[Wait(in_layer, node.name() if is_operator else _caller())] += 1

    def _enter(self, *unused: object) -> None:
        self._entered_at = torch.autograd._get_sequence_nr()

    def _leave(self, *unused: object) -> None:
        self._numbers.append(range(self._entered_at or 0, torch.autograd._get_sequence_nr()))
        self._entered_at = None


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        file = Path(frame.f_code.co_filename)
        if file.name != "fake_cuda.py" and not any(map(file.is_relative_to, MACHINERY)):
            return f"{file.stem}.{frame.f_code.co_name}"
        frame = frame.f_back
    return "torch"
