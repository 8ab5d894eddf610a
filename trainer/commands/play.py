"""`rlvlm play`: plays one row with the user's code in this process, and prints each context."""

import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from rlvlm.console import say
from rlvlm.episode import Episode, Segment
from rlvlm.errors import BadRow, UserError, require
from rlvlm.progress import doing
from rlvlm.settings import Settings, TeacherSettings
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.inputs.preflight import open_inputs
from rlvlm.trainer.playing.counts import PlayCounts
from rlvlm.trainer.playing.player import PlayOptions
from rlvlm.trainer.playing.starting import start_player
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.storage.failures import Incident
from rlvlm.workers.runtime.event_loop import lending_this_thread, wait


class _Transcript(PlayCounts):
    """It prints each turn before the user's code gets it, so it is in view at a breakpoint."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        super().__init__()
        self._decode = decode

    def add_turn(self, context: list[Segment], turn: Segment) -> None:
        super().add_turn(context, turn)
        tokens = sum(len(segment.ids) for segment in context)
        images = sum(picture.image_count for segment in context for picture in segment.pictures)
        say(f"--- turn {self.turns} sees {tokens} tokens; images: {images}", "bold")
        say("".join(self._decode(s.ids.tolist()) if s.sampled else s.text for s in context))
        say(f"--- the model replies, in {len(turn.ids)} tokens", "bold")
        say(self._decode(turn.ids.tolist()), "green")


def run(settings: Settings) -> None:
    key, source = _data(settings := _for_one_episode(settings))
    with doing("starting"), lending_this_thread(), ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rlvlm-")))
        inputs = open_inputs(
            settings, {key: source}, scratch, cleanup, own_loop=True, in_this_process=True
        )
        _read_row(data := inputs.data[key], index := settings.play.row)
        # The rewards are tried on made-up completions, which a user doesn't want to stop at.
        with mock.patch.object(sys, "breakpointhook", lambda *_, **__: None):
            inputs.settle_rewards()
        player = start_player(settings, inputs, cleanup, trains=False)
        incidents = list[Incident]()
        player.on_failures = lambda step, found, is_validation: incidents.extend(found)
        is_val = key == "data.val"
        sampling = settings.rollout.val_sampling if is_val else settings.rollout.train_sampling
        options = PlayOptions(replace(sampling, n=1))
        options.counts = _Transcript(inputs.spec.tokenizer.decode)
        (prompt,) = wait(PromptStream(data, [(0, index)], player.roles.data, 1).take())
        group = prompt.seeded(settings.trainer.seed, *(["validation"] if is_val else []))
        if settings.play.seed is not None:
            group.seed = settings.play.seed
        say(f"Row {index} of {key}", "bold")
        try:
            with doing("playing"):
                wait(player.play_batch([group], options))
        finally:
            _show_tracebacks(incidents)
    _show_result(group.episodes[0])


def _for_one_episode(settings: Settings) -> Settings:
    """Nothing is trained or written, so it can run beside a run with the same settings."""
    return replace(
        settings,
        algorithm=AlgorithmSettings(),
        teacher=TeacherSettings(),
        data=replace(settings.data, on_bad_row="error"),
        env=replace(settings.env, workers=None, resources={}),
        # Without data, an environment has a blank row for each prompt of a step.
        trainer=replace(settings.trainer, output_dir=None, steps=1),
    )


def _data(settings: Settings) -> tuple[str, Any]:
    data, chosen = settings.data, settings.play.data
    only_val = data.train is None and data.val is not None and not settings.env.makes_prompts
    if chosen == "val" or (chosen is None and only_val):
        return "data.val", data.val
    return "data.train", data.train


def _read_row(data: Dataset, index: int) -> None:
    """In place of the scan, which would read every row."""
    within = f"below {len(data.rows)}, the number of rows in {data.key}"
    require("play.row", index, index < len(data.rows), within)
    try:
        row = data.rows[index]
    except BadRow as error:
        raise UserError(f"{data.key}: {data.rows.where(index)}: {error}") from None
    data.most_media = {"image": len(row.images), "video": len(row.videos)}


def _show_tracebacks(incidents: Iterable[Incident]) -> None:
    for incident in incidents:
        say(f"--- {incident.cause}", "bold red")
        if incident.traceback:
            say(incident.traceback.rstrip())


def _show_result(episode: Episode) -> None:
    if episode.env_failure or episode.penalty_cause:
        raise UserError(f"The episode failed in {episode.env_failure or episode.penalty_cause}")
    if episode.turns > 1 and episode.reward is not None:
        say(f"--- each turn's reward: {', '.join(map(_number, episode.turn_rewards))}")
    parts = ", ".join(f"{name} {_number(value)}" for name, value in episode.reward_parts.items())
    cut = ", cut at a token limit" if episode.truncated else ""
    reward = f"{_number(episode.reward)} ({parts or 'no parts'})"
    say(f"--- turns: {episode.turns}{cut}; reward: {reward}", "bold")


def _number(value: float | None) -> str:
    return "none" if value is None else str(round(value, 6))
