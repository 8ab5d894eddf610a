"""The line that says what a run is doing."""

import io
import re
import threading

import pytest
from rich.console import Console

import rlvlm
from rlvlm import progress
from rlvlm.progress import Activity, doing, headline
from rlvlm.trainer.playing.episodes import EpisodePlayer
from tests.episodes import wandering
from tests.runs import small_run


class Screen(io.StringIO):
    def __init__(self):
        super().__init__()
        self.changed = threading.Condition()

    def write(self, text):
        with self.changed:
            self.changed.notify_all()
            return super().write(text)

    def shows(self, text):
        with self.changed:
            return self.changed.wait_for(lambda: text in self.getvalue(), 60)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_phase_that_blocks_is_shown_and_a_users_code_has_the_terminal(monkeypatch, is_terminal):
    console = Console(file=(screen := Screen()), force_terminal=is_terminal, _environ={}, width=200)
    monkeypatch.setattr(progress, "terminal", console)
    monkeypatch.setattr(progress, "say", console.print)
    monkeypatch.setattr(progress, "REFRESH_S", 0.01)
    monkeypatch.setattr(progress, "LOG_EVERY_S", 0.02)
    with headline(lambda: "step 2"), doing("update"):
        with doing(Activity("rollout", 4, "episodes", lambda: 1, lambda: ["3 turns"])):
            assert screen.shows("1/4 episodes, 3 turns, about 0:00:")
        assert screen.shows("Step 2: update 0:00:")
        with doing(Activity("callbacks", is_users=True)):
            before = screen.getvalue()
            if is_terminal:
                threading.Event().wait(0.1)
                assert screen.getvalue() == before
            else:
                assert screen.shows("Step 2: callbacks")
    assert ("\x1b[?25h" in screen.getvalue()) == is_terminal, "The cursor is back."


@pytest.mark.slow
def test_a_step_shows_its_episodes_turns_and_time_left(tiny, tmp_path, local, monkeypatch):
    lines, close = [], EpisodePlayer._close

    async def watched(player):
        lines.append(progress._display._line())
        await close(player)

    monkeypatch.setattr(EpisodePlayer, "_close", watched)
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path), "env.concurrency=2"]
    rlvlm.train([*run, "algorithm.kl_coef=0", "trainer.prompts_per_step=1", "trainer.save_every=0"])
    clock = r"0:\d\d:\d\d"
    rollout = rf"rollout {clock}, [12]/3 episodes, \d+ turns, [\d.,]+ tokens/s, about {clock} to go"
    assert re.fullmatch(rf"Step 1/2: {rollout}", lines[2])
    assert re.fullmatch(rf"Step 2/2 \(reward [\d.]+, {clock} left\): {rollout}", lines[-1])
