"""The marks that models put around their reasoning."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Marks:
    opening: str
    closing: str
    #: What the family's template writes on each side of the reasoning, and after the block.
    padding: str = ""
    gap: str = ""

    def block(self, reasoning: str) -> str:
        return f"{self.opening}{self.padding}{reasoning}{self.padding}{self.closing}{self.gap}"


_FINAL_CHANNEL = "<|start|>assistant<|channel|>final<|message|>"
THINK = Marks("<think>", "</think>", "\n", "\n\n")
#: Those of Gemma 4, gpt-oss, Mistral, Kimi and Seed, and the usual ones.
MARKS = (
    Marks("<|channel>thought", "<channel|>", "\n"),
    Marks("<|channel|>analysis<|message|>", "<|end|>", gap=_FINAL_CHANNEL),
    Marks("[THINK]", "[/THINK]"),
    Marks("◁think▷", "◁/think▷"),
    Marks("<seed:think>", "</seed:think>"),
    THINK,
)
_OPEN_AT_END = re.compile(rf"(?:{'|'.join(re.escape(marks.opening) for marks in MARKS)})\s*\Z")


def marks_of(template: str) -> Marks:
    """Those that a chat template writes, or strips from earlier turns."""
    return next((m for m in MARKS if m.opening in template or m.closing + m.gap in template), THINK)


def open_block(text: str) -> str:
    """The opening mark that the text ends in, with the space after it. Empty if there is none."""
    found = _OPEN_AT_END.search(text[-100:])
    return found[0] if found else ""


def unclosed(text: str) -> Marks | None:
    """The marks of the block that the text ends inside."""
    return next((m for m in MARKS if text.rfind(m.opening) > text.rfind(m.closing)), None)
