"""Keeps the model that did best in validation, in `best/`."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path

from rlvlm.console import say
from rlvlm.errors import UserError
from rlvlm.trainer.run.folder import whole_or_absent

FOLDER, RECORD = "best", "best.json"


def read_best(run: Path) -> dict | None:
    """Its `step`, `metric` and `value`."""
    record = run / FOLDER / RECORD
    return json.loads(record.read_bytes()) if record.is_file() else None


def require_room(run: Path, validates: bool) -> None:
    if not validates:
        raise UserError("trainer.best needs data.val, since it names a validation metric.")
    if (run / FOLDER).exists() and not read_best(run):
        raise UserError(f"trainer.best would overwrite {run / FOLDER}. Move it away.")


class Best:
    def __init__(self, run: Path, setting: str, resumed: bool) -> None:
        self.run, self.setting = run, setting
        self.sign = -1 if setting.startswith("-") else 1
        self.name = f"val/{setting.removeprefix('-').removeprefix('val/')}"
        self.metric = "-" * (self.sign < 0) + self.name
        # With no checkpoint the run starts afresh, perhaps with other settings.
        earlier = read_best(run) if resumed else None
        self.record = earlier if earlier and earlier["metric"] == self.metric else None

    def consider(
        self, step: int, metrics: Mapping[str, float], save: Callable[[Path], None]
    ) -> None:
        """Of equals, the first is kept."""
        if self.name not in metrics and not self.record:
            raise UserError(
                f"trainer.best={self.setting} is not a validation metric. "
                f"They are {', '.join(sorted(metrics))}."
            )
        value = metrics.get(self.name, math.nan)
        if self.sign * value > (self.sign * self.record["value"] if self.record else -math.inf):
            record = {"step": step, "metric": self.metric, "value": value}
            with whole_or_absent(self.run / FOLDER) as partial:
                save(partial)
                (partial / RECORD).write_text(json.dumps(record, indent=1))
            self.record = record
            say(f"{self.name} is {value:.3f}, the best so far. The model is in {self.run / FOLDER}")
