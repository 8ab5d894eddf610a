"""Users' code loads in its processes while the driver goes on."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Self

from rlvlm.workers.runtime.event_loop import Job, wait


class LoadsInBackground(AbstractContextManager):
    """Use it only after `wait_until_loaded`, or inside `with`."""

    def _start_loading(self) -> None:
        self.loading = Job(self._load())
        self.loading.start()

    def wait_until_loaded(self) -> None:
        """Raises UserError for a mistake in the code."""
        self.loading.result()

    def close(self) -> None:
        self.loading.cancel()
        wait(self._close())

    def __enter__(self) -> Self:
        try:
            self.wait_until_loaded()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    async def _load(self) -> None: ...

    @abstractmethod
    async def _close(self) -> None: ...
