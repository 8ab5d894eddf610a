"""One checkpoint on its way to the disk. It gets its name, and is reported, once it is whole."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rlvlm.console import say
from rlvlm.trainer.storage.checkpoint_format import State
from rlvlm.trainer.storage.folder import flush, whole_or_absent
from rlvlm.workers.runtime.event_loop import Job, wait
from rlvlm.workers.training.checkpoint_files import RankFile, complete, receipts
from rlvlm.workers.training.client import TrainingClient


class Saving:
    def __init__(
        self,
        folder: Path,
        state: State,
        actor: TrainingClient,
        add_files: Callable[[Path], None],
        on_saved: Callable[[Path, State], None],
    ) -> None:
        """Returns once training may go on. `state` lacks the checksums of the actor's files.

        `add_files` writes the driver's other files now. Another thread later calls `on_saved`.
        """
        self.step, self._began = state.step, time.monotonic()
        with ExitStack() as unless_begun:
            partial = unless_begun.enter_context(whole_or_absent(folder))
            (partial / "actor").mkdir()
            add_files(partial)
            wait(actor.begin_checkpoint(partial / "actor"))
            self._files, self._ranks = Job(actor.checkpoint_files()), len(actor.workers)
            threads = ThreadPoolExecutor(1, "checkpoint")
            given = unless_begun.pop_all(), partial, folder, state, on_saved
            self._outcome = threads.submit(self._complete, *given)
            threads.shutdown(wait=False)

    @property
    def has_ended(self) -> bool:
        return self._outcome.done()

    def result(self) -> None:
        """Waits for it, and raises what kept it from being saved."""
        self._outcome.result()

    def abandon(self) -> None:
        """It is still completed if all the ranks have written their files."""
        self._files.cancel_soon()
        wait_for([self._outcome])

    def _written(self, folder: Path) -> list[RankFile]:
        """By the ranks' receipts or their answers. A network disk may show a receipt late."""
        self._files.start()
        try:
            while not (found := receipts(folder, self._ranks)):
                if self._files.is_done:
                    return receipts(folder, self._ranks) or self._files.result()
                time.sleep(min((time.monotonic() - self._began) / 20, 1))
            return found
        finally:
            self._files.cancel()

    def _complete(
        self,
        naming: ExitStack,
        partial: Path,
        folder: Path,
        state: State,
        on_saved: Callable[[Path, State], None],
    ) -> None:
        with naming:
            state = replace(
                state, files=complete(partial / "actor", self._written(partial / "actor"))
            )
            state.write(partial)
            if (metrics := folder.parent.parent / "metrics.jsonl").exists():
                flush(metrics)  # So that the step's metrics reach the disk first.
        say(f"Saved {folder} in {time.monotonic() - self._began:.1f} s")
        on_saved(folder, state)
