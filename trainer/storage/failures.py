"""`failures.jsonl`: how often each kind of failure happened in each batch, with one traceback."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rlvlm.redaction import redact
from rlvlm.trainer.storage.folder import read_lines, replace_lines, write_lines

FILE = "failures.jsonl"


class Incident(NamedTuple):
    """One failure."""

    #: What failed and why, as in `step: KeyError at game.py:12: 'board'`.
    cause: str
    #: What came of it, in words.
    effect: str
    row: int | None = None
    traceback: str = ""

    @property
    def kind(self) -> str:
        """Without the error's own text, which often differs each time."""
        return ": ".join(self.cause.split(": ")[:2])[:200]


def by_kind(incidents: Iterable[Incident]) -> list[list[Incident]]:
    found = defaultdict(list)
    for incident in incidents:
        found[incident.kind, incident.effect].append(incident)
    return [*found.values()]


class FailureLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        #: The kinds whose traceback the file has.
        self._traced: set[tuple[str, str]] = set()

    def add(self, step: int, incidents: Iterable[Incident], is_validation: bool = False) -> None:
        for first, *others in by_kind(incidents):
            # The process that raised may not know every secret that the driver does.
            first = first._replace(cause=redact(first.cause), traceback=redact(first.traceback))
            line = {"step": step, "validation": is_validation, "kind": first.kind}
            line |= {"count": 1 + len(others)} | first._asdict()
            if (first.kind, first.effect) in self._traced:
                del line["traceback"]
            self._traced.add((first.kind, first.effect))
            write_lines(self._path, [line], "a")

    def rewind(self, step: int, keeps_its_validation: bool) -> None:
        """Forgets what came after the step. Batches that ran ahead left the lines out of order."""
        end = step, keeps_its_validation
        kept = [x for x in read_lines(self._path) if (x["step"], x["validation"]) <= end]
        if self._path.exists():
            replace_lines(self._path, kept)
        self._traced = {(line["kind"], line["effect"]) for line in kept if "traceback" in line}


def totals(folder: Path) -> list[dict[str, Any]]:
    """Each kind's first line, with the run's `count` and `last` step. The commonest is first."""
    kinds: dict[tuple[str, str], dict[str, Any]] = {}
    for line in read_lines(folder / FILE):
        total = kinds.setdefault((line["kind"], line["effect"]), line | {"count": 0, "last": 0})
        total |= {"count": total["count"] + line["count"], "last": max(total["last"], line["step"])}
        total["traceback"] = total.get("traceback") or line.get("traceback", "")
    return sorted(kinds.values(), key=lambda total: -total["count"])
