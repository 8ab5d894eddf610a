"""Notices a reward function that has stopped answering, as one does when its judge is down."""

import threading
import time
from collections import deque

from rlvlm import console
from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.scores import Failure, Outcomes, Reply

#: A function that gives no score for this long is reported.
_QUIET_S = 30.0
#: A function that has worked gets at least this long for a group, if its limit allows.
_PATIENCE_S = 45.0
#: After this many failures in a row, over twice the limit, a call that once worked is repeated.
_FAILURES = 3
#: The run stops when most completions time out in this many groups in a row.
_HUNG_GROUPS = 4
#: For a function that takes less per call, the messages to its process are the main cost.
_QUICK_S = 0.003


class Health:
    """Of one function. Any thread may report to it."""

    def __init__(self, name: str, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        self._lock = threading.Lock()
        #: The slowest call that worked, which is the likeliest to have reached a judge.
        self.proven: RewardRequest | None = None
        self._slowest = self._last_score = self._suspected = 0.0
        self._recent: deque[float] = deque([0.0], maxlen=32)
        self.is_quick = False
        self._hung: dict[int, tuple[int, list[Failure], int]] = {}
        self._verdict: str | None = None
        self.reset()

    def reset(self) -> None:
        """Begins a new count of the time and the failures since the last score."""
        self._since: float | None = None
        self._failures, self._warned = 0, False

    def check(self) -> None:
        if self._verdict:
            raise UserError(f"reward.functions: {self._name} {self._verdict}")

    def deadline(self, count: int) -> float:
        """For the first call on a group. Missing it costs no score, only a call per completion,
        so it need not wait for the whole limit when the function is known to be much faster."""
        with self._lock:
            recent = max(self._recent)
        usual = max(self._timeout_s, _PATIENCE_S, 5 * recent)
        return min(self._timeout_s * count, usual) if self.proven else self._timeout_s * count

    def waiting(self, start: float) -> None:
        """A call that began at `start` has not ended yet. It is not worth waiting for in vain."""
        self.check()
        with self._lock:
            self._warn_if_quiet(start, "It is still running")

    def ended(self, group: RewardRequest, reply: Reply, seconds: float) -> bool:
        """Whether it is time to repeat the `proven` call."""
        with self._lock:
            if not isinstance(reply, Failure):
                self._recent.append(seconds)
                self.is_quick = seconds < _QUICK_S
                if seconds >= self._slowest:
                    self.proven, self._slowest = group, seconds
                self.reset()
                self._last_score = time.monotonic()
                return False
            self._failures += 1
            cause = f"Row {group.row}: {reply.cause}"
            quiet = self._warn_if_quiet(time.monotonic() - seconds, cause)
            if not self.proven or self._failures < _FAILURES or quiet < 2 * self._timeout_s:
                return False
            self._failures, self._suspected = 0, time.monotonic()
            self._warn(quiet, cause)
            return True

    def repeated(self, reply: Reply) -> None:
        """If what once worked now fails, the completions were not to blame."""
        if not isinstance(reply, Failure):
            self.reset()
        elif (
            self._last_score < self._suspected
        ):  # Otherwise another call has been answered meanwhile.
            self._verdict = (
                "has stopped answering, even for completions that it scored before. "
                f"The last cause: {reply.cause}"
            )

    def scored(self, number: int, row: int, outcomes: Outcomes) -> None:
        """Groups are numbered as they were submitted, since hung ones all tend to end last."""
        late = [o for o in outcomes if isinstance(o, Failure) and o.timed_out]
        if 2 * len(late) <= len(outcomes):
            return
        with self._lock:
            self._hung[number] = row, late, len(outcomes)
            for first in range(number - _HUNG_GROUPS + 1, number + 1):
                run = [self._hung[n] for n in range(first, first + _HUNG_GROUPS) if n in self._hung]
                if len(run) == _HUNG_GROUPS:
                    count, total = sum(len(g[1]) for g in run), sum(g[2] for g in run)
                    share = f"all {total}" if count == total else f"{count} of the {total}"
                    self._verdict = (
                        f"timed out on {share} completions of {_HUNG_GROUPS} prompts in a row. "
                        f"Row {run[0][0]}: {run[0][1][0].cause}"
                    )

    def _warn_if_quiet(self, start: float, detail: str) -> float:
        if self._since is None:
            self._since = max(start, self._last_score)
        quiet = time.monotonic() - self._since
        if quiet >= max(_QUIET_S, 1.5 * max(self._recent)):
            self._warn(quiet, detail)
        return quiet

    def _warn(self, quiet: float, detail: str) -> None:
        if not self._warned:
            self._warned = True
            console.warn(f"The reward {self._name} has given no score for {quiet:.0f} s. {detail}.")
