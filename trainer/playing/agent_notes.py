"""What a user is told of their agent: each remark once, and its failures in a log."""

from pathlib import Path

from rlvlm.agents.calls import Outcome
from rlvlm.console import warn
from rlvlm.errors import naming
from rlvlm.redaction import redact

#: Later failures get only their line, so that a long run doesn't fill the disk.
MOST_TRACES = 1000


class AgentNotes:
    def __init__(self, log_folder: Path | None) -> None:
        self._log = log_folder / "agent.log" if log_folder else None
        self._topics: set[str] = set()
        self._traces = 0

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(text)

    def log_failure(self, episode: str, outcome: Outcome) -> None:
        if not self._log:
            return
        self.warn_once("failure", f"The agent failed. Its tracebacks are in {self._log}")
        self._traces += 1
        trace = outcome.trace if self._traces <= MOST_TRACES else ""
        self._log.parent.mkdir(exist_ok=True)
        with naming(self._log), self._log.open("a", errors="replace") as file:
            file.write(redact(f"=== {episode}: {outcome.failure}\n{trace}".rstrip()) + "\n\n")
