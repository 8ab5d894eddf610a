"""Tells a reward function that is broken from one that the policy's completions make fail.

However often it fails, a function is broken only if it has never worked in this run, or if it
now also fails on a call that worked before.
"""

import time
from collections import deque

from rlvlm import console
from rlvlm.errors import UserError
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.rewards.scores import Failure, Outcomes, Reply, failure_of

#: A function that gives no score for this long is reported.
_QUIET_S = 30.0
#: A function that has worked gets at least this long for a group, if its limit allows.
_PATIENCE_S = 45.0
#: After this many failures in a row, over twice the limit, a call that once worked is repeated.
_FAILURES = 3
#: So it is when most completions time out in this many groups in a row.
_HUNG_GROUPS = 4
#: The same before the first step, where a greedy policy may take the same action on every row.
_HUNG_GROUPS_BEFORE_TRAINING = 32
#: How often the repeated call must fail. A function that has failed and recovered may fail by
#: chance: if it does so seven times in ten, 20 in a row have a chance of 0.1%.
_REPEATS, _REPEATS_IF_FLAKY = 3, 20


def has_failed(outcome: object) -> bool:
    """A judge's reply with no score still shows that the judge works."""
    return isinstance(outcome, Failure) and not outcome.answered


class Health:
    """Of one function."""

    def __init__(self, name: str, timeout_s: float) -> None:
        self._name, self._timeout_s = name, timeout_s
        #: Of the calls that worked, the slowest for each of its completions. It is the likeliest
        #: to have reached a server, and a small call is the least likely to fail by chance.
        self.proven: RewardRequest | None = None
        #: Whether any completion has had its final outcome from a call that worked.
        self.has_worked = False
        self._has_failed = self._is_flaky = False
        self._slowest = self._last_score = 0.0
        self._recent: deque[float] = deque([0.0], maxlen=32)
        self._hung: dict[int, tuple[int, list[Failure], int]] = {}
        self._verdict: str | None = None
        self.reset()

    @property
    def repeats(self) -> int:
        """How often the `proven` call must fail to show that the function is broken."""
        return _REPEATS_IF_FLAKY if self._is_flaky else _REPEATS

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
        recent = max(self._recent)
        usual = max(self._timeout_s, _PATIENCE_S, 5 * recent)
        return min(self._timeout_s * count, usual) if self.proven else self._timeout_s * count

    @property
    def reminder_s(self) -> float:
        """How often to be told of a call that is `still_running`."""
        return max(_QUIET_S / 6, 0.1)

    def still_running(self, start: float) -> None:
        self._warn_if_quiet(start, "It is still running")

    def ended(self, group: RewardRequest, reply: Reply, seconds: float) -> bool:
        """Whether it is time to repeat the `proven` call."""
        if not isinstance(reply, Failure):
            self._recent.append(seconds)
            if (each := seconds / max(len(group.completions), 1)) >= self._slowest:
                self.proven, self._slowest = group, each
            self._is_flaky = self._has_failed
            self.reset()
            self._last_score = time.monotonic()
            return False
        self._failures += 1
        self._has_failed = True
        cause = f"Row {group.row}: {reply.cause}"
        quiet = self._warn_if_quiet(time.monotonic() - seconds, cause)
        if not self.proven or self._failures < _FAILURES or quiet < 2 * self._timeout_s:
            return False
        self._failures = 0
        return True

    def repeated(self, reply: Reply, is_last: bool) -> bool:
        """Takes what came of repeating the `proven` call, and gives whether it worked again."""
        if not (failure := failure_of(reply)):
            self.reset()
            self._last_score = time.monotonic()
            return True
        self._slowest = 0.0  # If it fails by chance, the next call that works is a better one.
        self._warn(time.monotonic() - self._last_score, f"The last cause: {failure.cause}")
        if is_last:
            self._verdict = (
                "has stopped answering, even for completions that it scored before. "
                f"The last cause: {failure.cause}"
            )
        return False

    def scored(self, number: int, row: int, outcomes: Outcomes, before_training: bool) -> bool:
        """Takes a group's outcomes, and gives whether it is time to repeat the `proven` call.

        Groups are numbered as they were submitted, since hung ones all tend to end last.
        """
        late = [o for o in outcomes if isinstance(o, Failure) and o.timed_out]
        if not all(map(has_failed, outcomes)):
            self.has_worked = True
        if 2 * len(late) <= len(outcomes):
            return False
        self._hung[number] = row, late, len(outcomes)
        length = _HUNG_GROUPS_BEFORE_TRAINING if before_training else _HUNG_GROUPS
        if not (numbers := self._hung_in_a_row(number, length)):
            return False
        hung = [self._hung.pop(n) for n in numbers]
        if self.proven:
            return True
        self._verdict = (
            f"timed out on all {sum(total for _, _, total in hung)} completions of {length} "
            f"prompts in a row. Row {hung[0][0]}: {hung[0][1][0].cause}"
        )
        return False

    def _hung_in_a_row(self, number: int, length: int) -> range | None:
        for first in range(number - length + 1, number + 1):
            if all(n in self._hung for n in range(first, first + length)):
                return range(first, first + length)
        return None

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
