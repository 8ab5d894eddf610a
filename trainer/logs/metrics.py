"""Records each step's metrics and episodes: on disk, in the terminal and with the trackers."""

import itertools
import time
from collections import deque
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from rlvlm.batch import by_episode, by_turn, tokens_in_loss
from rlvlm.console import duration, say, warn
from rlvlm.episode import Group
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.logs.advice import Advisor, missing_signal, no_gradient_warning
from rlvlm.trainer.logs.completions import (
    FOR_THE_REPORT,
    completion_lines,
    env_metrics,
    means,
    sampled_tokens,
    with_logged,
)
from rlvlm.trainer.logs.report import write_report
from rlvlm.trainer.logs.samples import training_samples, validation_samples
from rlvlm.trainer.logs.trackers import Trackers
from rlvlm.trainer.storage.failures import FailureLog
from rlvlm.trainer.storage.folder import read_lines, replace_lines, step_file, write_lines

REPORT_EVERY_S = 30
STEP_FOLDERS = ("rollouts", "validation", "samples/train", "samples/validation")
#: These have no meaning for demonstrations.
SAMPLED = {"reward/mean", "reward/unscored", "groups/constant", "rollout/staleness"}
SAMPLED |= {"mismatch/mean_abs", "length/truncated", "reward/failed", "groups/no_advantage"}


class TrainedGroup(NamedTuple):
    group: Group
    #: For each episode: its advantage, and whether any of its tokens is in the loss.
    advantages: list[float]
    in_loss: list[bool]
    #: For each episode and turn, the mean advantage of its tokens.
    turn_advantages: list[list[float]]
    #: Whether any token in the loss has an advantage other than 0.
    has_advantage: bool


def trained_groups(groups: list[Group], batch: TensorDict) -> list[TrainedGroup]:
    """`batch` is those groups, with their advantages."""
    all_in_loss = (tokens_in_loss(batch) > 0).tolist()
    episodes = batch["episode_advantages"].tolist()
    rows = zip(groups, episodes, all_in_loss, by_episode(batch, "advantages"), strict=True)
    trained = []
    for (group, advantages, in_loss, by_token), masks in zip(
        rows, by_episode(batch, "loss_mask"), strict=True
    ):
        count = len(group.episodes)
        # A copy, since a loop may go on to change the group's list of episodes.
        copy = replace(group, episodes=[*group.episodes])
        turns = [
            [float(turn.numpy().mean(dtype=np.float64)) for turn in by_turn(episode, values)]
            for episode, values in zip(group.episodes, by_token, strict=False)
        ]
        pairs = zip(by_token, masks, strict=True)
        is_moved = any(values.numpy()[mask.numpy()].any() for values, mask in pairs)
        trained.append(TrainedGroup(copy, advantages[:count], in_loss[:count], turns, is_moved))
    return trained


def is_validated(line: Mapping[str, Any]) -> bool:
    return "val/reward" in line or "val/loss" in line


class MetricsLog(AbstractContextManager):
    def __init__(self, folder: Path, settings: Settings, data: Mapping[str, Dataset]) -> None:
        self.folder, self.settings, self.data = folder, settings, data
        self.metrics, self.warnings = folder / "metrics.jsonl", folder / "warnings.jsonl"
        self.trackers, self.failures = Trackers(settings, folder), FailureLog(folder)
        self._step_times: deque[float] = deque(maxlen=20)
        self._written_at = 0.0
        self._reported_at: float | None = None

    def __exit__(self, failure: type | None, *_: object) -> None:
        self.trackers.close()
        if self._reported_at is not None:
            with suppress(*([OSError] if failure else [])):  # A second error would hide the first.
                self._report()

    def rewind(self, step: int) -> dict[str, Any]:
        """Forgets what came after `step`, which is about to be done again. Gives its line."""
        last = step or -1  # With no checkpoint, the settings behind step 0 may have changed.
        for path in (self.metrics, self.warnings):
            if path.exists():
                kept = itertools.takewhile(lambda line: line["step"] <= last, read_lines(path))
                replace_lines(path, kept)
        for kind in STEP_FOLDERS:
            for path in (self.folder / kind).glob("step_*.jsonl"):
                if int(path.stem[5:]) > last:
                    path.unlink()
        self.advisor, line = Advisor(self.settings), dict[str, Any]()
        for line in read_lines(self.metrics):
            self.advisor.observe(line)
            self._step_times.extend([line["time/step"]] if "time/step" in line else [])
        self.failures.rewind(last, is_validated(line))
        self.trackers.open(last + 1)
        self._reported_at = self._written_at = 0.0
        return line

    def write_rollouts(
        self, step: int, trained: list[TrainedGroup], others: dict[str, float]
    ) -> dict[str, float]:
        """Writes the step's episodes. Gives the metrics that come from them, and the `others`."""
        groups, data = [item.group for item in trained], self.data.get("data.train")
        credits = (
            {"advantage": advantage, "turn_advantages": turns}
            for item in trained
            for advantage, turns in zip(item.advantages, item.turn_advantages, strict=True)
        )
        pairs = zip(completion_lines(groups, pictures=True), credits, strict=True)
        lines: list[dict[str, Any]] = [line | credit for line, credit in pairs]
        in_loss = (flag for item in trained for flag in item.in_loss)
        marked = (line | {"trained": flag} for line, flag in zip(lines, in_loss, strict=True))
        rows = [group.full_row for group in groups if group.episodes]
        samples = training_samples(marked if "env" in lines[0] else lines, rows, self.settings.data)
        for line in lines:
            for name in FOR_THE_REPORT:
                line.pop(name, None)
        write_lines(step_file(self.folder, "rollouts", step), lines)
        self._keep("train", step, samples)
        tokens, sources = sum(map(sampled_tokens, lines)), self._by_source(groups)
        # Demonstrations beside samples would pass for constant, unscored groups.
        if any(group.sampling for group in groups):
            is_sampled = (group.sampling for group in groups for _ in group.episodes)
            lines = [*itertools.compress(lines, is_sampled)]
            trained = [item for item in trained if item.group.sampling]
            groups = [item.group for item in trained]
        found = means(lines)
        episodes = [(group, episode) for group in groups for episode in group.episodes]
        versions = {episode.version for _, episode in episodes}
        lengths = [*map(sampled_tokens, lines)]
        # An episode that failed before its first turn may have no prompt yet.
        prompt_lengths = [len((e.prompt or g.prompt).ids) for g, e in episodes if e.segments]
        metrics = {name: value for name, value in found.items() if name.startswith("reward/")} | {
            "reward/mean": found["reward"],
            "reward/unscored": sum(line["reward"] is None for line in lines),
            "reward/failed": found["failed"],
            "length/mean": found["length"],
            "length/max": max(lengths),
            "length/truncated": found["truncated"],
            "length/prompt_mean": fmean(prompt_lengths),
            "groups/constant": fmean(not group.is_informative for group in groups),
            "groups/no_advantage": fmean(not item.has_advantage for item in trained),
            "tokens": tokens,
            "rollout/staleness": max((step - 1 - v for v in versions if v is not None), default=0),
            "data/skipped_rows": len(data.bad) if data else 0,
            **env_metrics(lines),
            **sources,
            **others,
        }
        if any(episode.record or len(episode.segments) > 1 for _, episode in episodes):
            shown = (len(line["completion_ids"]) - sampled_tokens(line) for line in lines)
            metrics["length/observed"] = fmean(shown)
            metrics["length/context_max"] = max(e.longest_branch(g.prompt) for g, e in episodes)
        if not any(group.sampling for group in groups):
            metrics = {name: value for name, value in metrics.items() if name not in SAMPLED}
        return with_logged(metrics, lines)

    def _by_source(self, groups: list[Group]) -> dict[str, float]:
        data, metrics = self.data.get("data.train"), dict[str, float]()
        by_name: dict[str, list[Group]] = {
            name: [] for name in sorted(data.sources if data else ())
        }
        for group in groups:
            by_name.setdefault(group.data_source, []).append(group)
        for name, its_groups in by_name.items() if len(by_name) > 1 else ():
            metrics[f"source/{name}/prompts"] = len(its_groups)
            if episodes := [episode for group in its_groups for episode in group.episodes]:
                metrics[f"source/{name}/length"] = fmean(
                    int(episode.sampled_mask.sum()) for episode in episodes
                )
            if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
                metrics[f"source/{name}/reward"] = fmean(rewards)
        return metrics

    def write(self, step: int, steps: int | None, metrics: dict[str, float]) -> dict[str, float]:
        """Gives the line that it wrote."""
        line = {"step": step} | metrics
        line["time/tokens_per_s"] = line["tokens"] / line["time/step"]
        write_lines(self.metrics, [line], "a")
        # By the clock, so that the time left counts validations, saves and callbacks too.
        before, self._written_at = self._written_at, time.monotonic()
        self._step_times.append(self._written_at - before if before else line["time/step"])
        facts = [f"Step {step}", self.headline(line), f"length {line['length/mean']:.1f}"]
        if missing := missing_signal(line):
            facts.append(missing)
        if "mismatch/mean_abs" in line:
            facts.append(f"mismatch {line['mismatch/mean_abs']:.1e}")
        facts.append(f"{line['time/step']:.1f} s")
        if steps and step <= steps:
            facts[0] += f"/{steps}"
            facts.append(f"{duration(self.seconds_for(steps - step) or 0)} left")
        say("  ".join(facts))
        if line["updates/skipped"]:
            warn(f"Step {step} skipped an update whose loss or gradient was not finite.")
        for advice in self.advisor.observe(line):
            self._warn(step, advice)
        self._publish(step, line)
        return line

    def seconds_for(self, steps: int) -> float | None:
        """At the pace of the latest steps. None before the first has ended."""
        return steps * fmean(self._step_times) if self._step_times else None

    def warn_if_nothing_was_learnt(self, step: int) -> None:
        if text := no_gradient_warning(read_lines(self.metrics)):
            self._warn(step, text)

    def _warn(self, step: int, text: str) -> None:
        warn(text)
        write_lines(self.warnings, [{"step": step, "text": text}], "a")

    def headline(self, line: dict[str, float]) -> str:
        """What the run is trying to move."""
        if "reward/failed" not in line:  # It trained on demonstrations.
            return f"loss {line['loss']:.3f}"
        taught = f"  distill/kl {line['distill/kl']:.3f}" if "distill/kl" in line else ""
        failed = f"  failed {line['reward/failed']:.0%}" if line["reward/failed"] else ""
        return f"reward {line['reward/mean']:.3f}{failed}{taught}"

    def amend(self, step: int, metrics: dict[str, float]) -> None:
        """Adds to a step's line that is already written, or begins step 0's."""
        lines = [*read_lines(self.metrics)] or [{"step": step}]
        if new := {name: value for name, value in metrics.items() if lines[-1].get(name) != value}:
            replace_lines(self.metrics, [*lines[:-1], lines[-1] | new])
            self._publish(step, new)

    def _publish(self, step: int, line: dict[str, float]) -> None:
        if "time/validation" in line:
            facts = [
                f"{n} {line[f'val/{n}']:.3f}" for n in ("reward", "loss") if f"val/{n}" in line
            ]
            facts += [f"failed {line['val/failed']:.0%}"] if line.get("val/failed") else []
            say(f"Validation at step {step}: {'  '.join(facts)}", "bold")
        if "time/validation" in line and "val/reward" in line:
            lines = read_lines(step_file(self.folder, "validation", step))
            self._keep("validation", step, validation_samples(lines, self.data["data.val"]))
        self.trackers.log("scalars", step, line)
        if time.time() > (self._reported_at or 0) + REPORT_EVERY_S:
            self._report()

    def _keep(self, kind: str, step: int, samples: list[dict[str, Any]]) -> None:
        write_lines(step_file(self.folder, f"samples/{kind}", step), samples)
        self.trackers.log("table", step, kind, samples)

    def _report(self) -> None:
        write_report([self.folder], self.folder / "report.html")
        self._reported_at = time.time()
