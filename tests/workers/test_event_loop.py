"""Ctrl-C leaves no job running."""

import asyncio

import pytest

from rlvlm.workers.runtime.event_loop import Job, wait
from tests.sessions import interrupt_next_job


@pytest.mark.parametrize("has_started", [False, True])
def test_an_interrupt_as_a_job_starts_ends_its_coroutine(monkeypatch, has_started):
    coroutine = asyncio.sleep(600)
    interrupt_next_job(monkeypatch, has_started)
    with pytest.raises(KeyboardInterrupt):
        wait(coroutine)
    assert coroutine.cr_frame is None


def test_a_job_that_is_cancelled_twice_finishes_its_clean_up():
    steps = []

    async def work():
        try:
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.05)
            steps.append("cleaned up")

    job = Job(work())
    job.start()
    wait(asyncio.sleep(0))
    job.cancel_soon()
    wait(asyncio.sleep(0))
    job.cancel()
    assert steps == ["cleaned up"]
