"""Groups that are being sampled and scored while their loop does something else."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from rlvlm.console import warn
from rlvlm.episode import Group
from rlvlm.errors import UserError
from rlvlm.seeds import derive_seed
from rlvlm.trainer.playing.player import PlayOptions
from rlvlm.trainer.playing.scoring import require_an_episode
from rlvlm.trainer.run.steps import Steps
from rlvlm.trainer.session.rows import ParsedRow, prepare_rows
from rlvlm.trainer.sources.prompts import PreparedPrompt
from rlvlm.workers.runtime.event_loop import Job, wait


class PendingGroups:
    """What `Session.start_sampling` gives."""

    def __init__(
        self,
        steps: Steps,
        rows: Sequence[PreparedPrompt | ParsedRow],
        options: PlayOptions,
        seed_parts: tuple[int | str, ...],
        recovering: Callable[[], AbstractContextManager[Any]],
        on_result: Callable[[list[Group]], None],
        unfinished: set["PendingGroups"],
    ) -> None:
        """`recovering` wraps each wait. This object is in `unfinished` until taken or cancelled."""
        self._steps, self._recovering, self._on_result = steps, recovering, on_result
        self._are_sampled = asyncio.Event()
        self._activity = options.counts.activity("rollout", len(rows) * options.sampling.n)
        self._groups: list[Group] | None = None
        self._error: BaseException | None = None
        self._job = Job(self._play(rows, options, seed_parts))
        self._unfinished = unfinished
        try:
            unfinished.add(self)
            self._job.start()
        except BaseException:  # Ctrl-C, after which the caller has nothing to cancel.
            self.cancel()
            raise

    def result(self) -> list[Group]:
        """Waits for the groups."""
        with self._waiting():
            if self._groups is None:
                with self._steps.timer.phase("rollout", self._activity):
                    wait(self._are_sampled.wait())
                with self._steps.timer.phase("reward"):
                    self._accept(self._job.result())
        assert self._groups is not None
        return self._groups

    async def result_async(self) -> list[Group]:
        """The same, without blocking the caller's event loop."""
        with self._waiting():
            if self._groups is None:
                self._accept(await self._job.result_async())
        assert self._groups is not None
        return self._groups

    def cancel(self, error: BaseException | None = None) -> None:
        """Ends what is left of the work. `result` then raises `error`."""
        if self._groups is None:
            self.cancel_soon(error)
            self._job.cancel()
        self._unfinished.discard(self)

    def cancel_soon(self, error: BaseException | None = None) -> None:
        """The same, without waiting for the work to end."""
        if self._groups is None:
            self._error = self._error or error or UserError("This sampling was cancelled.")
            self._job.cancel_soon()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if self._error:
            raise self._error
        with self._recovering():
            try:
                yield
            except BaseException as error:
                if self._error:  # It was cancelled meanwhile, as by a restart.
                    raise self._error from None
                self.cancel(error if isinstance(error, UserError) else None)
                raise

    def _accept(self, groups: list[Group]) -> None:
        self._on_result(groups)
        self._groups = groups
        self._unfinished.discard(self)

    async def _play(
        self,
        rows: Sequence[PreparedPrompt | ParsedRow],
        options: PlayOptions,
        seed_parts: tuple[int | str, ...],
    ) -> list[Group]:
        player, left = self._steps.player, len(rows)

        def on_sampled(_: Group) -> None:
            nonlocal left
            left -= 1
            if not left:
                self._are_sampled.set()

        try:
            prompts = await prepare_rows(rows, player.roles)
            groups = [
                prompt.seeded(player.settings.trainer.seed, *seed_parts) for prompt in prompts
            ]
            _make_seeds_differ(groups)
            return await player.play_batch(groups, options, on_sampled)
        finally:
            self._are_sampled.set()


class EpisodeChecks:
    """Notices a broken environment in a run's sampled batches."""

    def __init__(self, prompts_per_step: int, takes_seed: bool) -> None:
        """If `reset` `takes_seed`, its problems may well differ only after the first screen."""
        self._prompts_per_step = prompts_per_step
        self._has_worked, self._compares_prompts = False, not takes_seed

    def check(self, groups: list[Group]) -> None:
        # On a few rows, such as those of a run's last step, the policy may well always fail.
        if not self._has_worked or len(groups) >= self._prompts_per_step:
            require_an_episode(groups)
            self._has_worked = True
        if self._compares_prompts and len(groups) > 1:
            self._compares_prompts = False
            _warn_if_reset_gives_one_prompt(groups)


def _make_seeds_differ(groups: list[Group]) -> None:
    """A row that is given twice must not be given the same completions twice."""
    seeds = set()
    for group in groups:
        while group.seed in seeds:
            group.seed = derive_seed(group.seed, "again")
        seeds.add(group.seed)


def _warn_if_reset_gives_one_prompt(groups: list[Group]) -> None:
    records = [episode.record for group in groups for episode in group.episodes if episode.record]
    starts = {ascii((record.opening, record.thumbnails[:1])) for record in records}
    has_prompts = any(group.data_prompt or group.columns.get("image_sizes") for group in groups)
    if len(starts) == 1 and not (has_prompts or records[0].agent):
        warn(
            "`reset` gave every episode the same prompt. Each has a new instance, so a counter "
            "or a seeded generator from `__init__` starts afresh. Give `reset` a parameter `seed`, "
            "and draw the problem from it."
        )
