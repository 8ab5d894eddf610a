"""What a user is told of their agent: each remark once, and its failures in a log."""

from pathlib import Path

from rlvlm.agents.calls import Outcome
from rlvlm.console import warn
from rlvlm.errors import naming
from rlvlm.redaction import redact

#: A traceback is written once, and so many of them, so that a long run doesn't fill the disk.
MOST_TRACES = 1000


class AgentNotes:
    def __init__(self, log_folder: Path | None) -> None:
        self._log = log_folder / "agent.log" if log_folder else None
        self._topics: set[str] = set()
        self._traces: set[int] = set()

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(text)

    def log_failure(self, episode: str, outcome: Outcome) -> None:
        if self._log:
            self.warn_once("failure", f"The agent failed. Its tracebacks are in {self._log}")
        self.log(episode, outcome)

    def log(self, episode: str, outcome: Outcome) -> None:
        if not self._log:
            return
        trace = ""
        if hash(outcome.trace) not in self._traces and len(self._traces) < MOST_TRACES:
            self._traces.add(hash(trace := outcome.trace))
        self._log.parent.mkdir(exist_ok=True)
        with naming(self._log), self._log.open("a", errors="replace") as file:
            file.write(redact(f"=== {episode}: {outcome.failure}\n{trace}".rstrip()) + "\n\n")
