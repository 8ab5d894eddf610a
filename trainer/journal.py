"""Records each step: its times, metrics and completions, on disk and in the terminal."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensordict import TensorDict

from rlvlm.algorithm.updates import constant_groups
from rlvlm.batch import prompt_lengths
from rlvlm.trainer.console import duration, say, warn
from rlvlm.trainer.run_folder import step_file, write_lines
from rlvlm.trainer.scoring import completion_lines, means


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._times: dict[str, float] = defaultdict(float)
        self._step_times: list[float] = []
        self.unscored_steps = 0

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._times[f"time/{phase}"] += time.perf_counter() - start

    def describe(self, step: int, batch: TensorDict) -> dict[str, float]:
        """Writes the step's completions, and gives the metrics that come from them."""
        lines = list(completion_lines(batch))
        write_lines(step_file(self.folder, "rollouts", step), lines)
        found, lengths = means(lines), batch["completion_lengths"]
        self.unscored_steps = self.unscored_steps + 1 if found["unscored"] == 1 else 0
        if self.unscored_steps:
            warn(f"No completion of step {step} got a reward.")
        parts = {name: value for name, value in found.items() if name.startswith("reward/")}
        return parts | {
            "reward/mean": found["reward"],
            "reward/unscored": int(batch["rewards"].isnan().sum()),
            "length/mean": found["length"],
            "length/max": int(lengths.max()),
            "length/truncated": found["truncated"],
            "length/prompt_mean": sum(prompt_lengths(batch)) / len(batch),
            "groups/constant": float(constant_groups(batch).float().mean()),
            "tokens": int(lengths.sum()),
        }

    def write(self, step: int, steps: int, metrics: dict[str, float]) -> None:
        line = {"step": step} | metrics | self._times
        self._times.clear()
        if step:
            line["time/tokens_per_s"] = line["tokens"] / line["time/step"]
            self._step_times = [*self._step_times[-19:], line["time/step"]]
            left = (steps - step) * sum(self._step_times) / len(self._step_times)
            say(
                f"Step {step}/{steps}  reward {line['reward/mean']:.3f}  "
                f"length {line['length/mean']:.1f}  mismatch {line['mismatch/mean_abs']:.1e}  "
                f"{line['time/step']:.1f} s  {duration(left)} left"
            )
        if "val/reward" in line:
            say(f"Validation at step {step}: reward {line['val/reward']:.3f}", "bold")
        if line.get("updates/skipped"):
            warn(f"Step {step} skipped an update whose loss or gradient was not finite.")
        write_lines(self.folder / "metrics.jsonl", [line], "a")
