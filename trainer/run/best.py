"""Keeps the model that did best in validation, in `best/`."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from rlvlm.console import say, warn
from rlvlm.errors import UserError
from rlvlm.rewards.loading import BUILT_IN, ENV_PART
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run.conditions import Conditions
from rlvlm.trainer.storage.folder import (
    BEST,
    BEST_RECORD,
    read_best,
    read_lines,
    recover,
    replace_text,
    step_file,
    whole_or_absent,
)

CONDITIONS = "conditions.json"
#: Where a model goes whose record can't be compared with later validations.
EARLIER = "earlier_best"


def require_room(run: Path, validates: bool) -> None:
    if not validates:
        raise UserError("trainer.best needs data.val, since it names a validation metric.")
    if (run / BEST).exists() and not read_best(run):
        raise UserError(f"trainer.best would overwrite {run / BEST}. Move it away.")


def require_known_metric(settings: Settings, inputs: Inputs) -> None:
    """Where only a reward's own results can tell, the first validation decides."""
    data, rewards = inputs.data["data.val"], inputs.scorer.rewards
    name = _metric_name(str(settings.trainer.best))
    known = ["val/loss"] if settings.algorithm.supervised else []
    if not data.supervised:
        names = ["reward", "length", "truncated", "failed", "unscored"]
        names += [f"reward/{reward.name}" for reward in rewards]
        names += [f"source/{source}" for source in data.sources if len(data.sources) > 1]
        if settings.env.makes_prompts:
            names += [f"reward/{ENV_PART}"]
        if settings.env.is_used:
            names += ["env/turns", "env/errors", "env/timeouts", "env/abandoned"]
        known += [f"val/{each}" for each in names]
        # A user's function may give a dict of parts, or log numbers under any name.
        starts = [f"val/reward/{r.name}/" for r in rewards if r.source not in BUILT_IN]
        if name.startswith((*starts, "val/source/unnamed")) or inputs.scorer.may_log_metrics:
            return
    if name not in known:
        raise _unknown_metric(settings.trainer.best, known)


def _metric_name(setting: str) -> str:
    return f"val/{setting.removeprefix('-').removeprefix('val/')}"


def _unknown_metric(setting: str | None, known: Iterable[str]) -> UserError:
    return UserError(
        f"trainer.best={setting} is not a validation metric. They are {', '.join(sorted(known))}."
    )


class Best:
    """A kept model is deleted only for one that did better under the same conditions."""

    def __init__(self, run: Path, settings: Settings, conditions: Conditions) -> None:
        """Call it before the run writes to its folder, which says how the record was measured."""
        self.run, self.folder, self.conditions = run, run / BEST, conditions
        self.setting, self.max_unscored = str(settings.trainer.best), settings.trainer.max_unscored
        self.on_failure = settings.reward.on_failure
        self.name = _metric_name(self.setting)
        self.sign = -1 if self.setting.startswith("-") or self.name == "val/loss" else 1
        self.metric = f"-{self.name}" if self.sign < 0 else self.name
        recover(self.folder)
        self.record = read_best(run)
        #: What has changed since the model in `best/` was measured.
        self._changed = self._changed_since(self.record) if self.record else []
        if self._changed:
            self.record = None

    def consider(
        self, step: int, metrics: Mapping[str, float], save: Callable[[Path], None]
    ) -> None:
        """Of equals, the first is kept."""
        is_sampled = self.name != "val/loss"
        # The mean of the rest may be anything.
        if is_sampled and metrics["val/unscored"] > self.max_unscored:
            warn(
                f"The validation of step {step} doesn't count for trainer.best, since "
                f"{metrics['val/unscored']:.0%} of it is unscored, over trainer.max_unscored."
            )
            return
        if is_sampled and metrics.get("val/failed") and self._gains_by_failing(step):
            warn(
                f"The validation of step {step} doesn't count for trainer.best, since its failures "
                "raise its mean. Set reward.on_failure to a number below all your rewards."
            )
            return
        if self.name not in metrics and not self.record:
            raise _unknown_metric(self.setting, metrics)
        value = metrics.get(self.name, math.nan)
        if self.sign * value > (self.sign * self.record["value"] if self.record else -math.inf):
            record = {"step": step, "metric": self.metric, "value": value}
            with whole_or_absent(self.folder) as partial:
                save(partial)
                (partial / BEST_RECORD).write_text(json.dumps(record, indent=1))
                self._write(self.conditions, partial)
                if self._changed:
                    self._set_aside()
            self.record = record
            say(f"{self.name} is {value:.3f}, the best so far. The model is in {self.folder}")

    def _gains_by_failing(self, step: int) -> bool:
        """A failure that is alone in its group may get 0, which beats a negative reward."""
        if self.on_failure != "lowest":
            return False
        lines = read_lines(step_file(self.run, "validation", step))
        scored = [(line["failed"], line["reward"]) for line in lines if line["reward"] is not None]
        failed = [reward for cause, reward in scored if cause]
        others = [reward for cause, reward in scored if not cause]
        return bool(failed) and (not others or fmean(failed) > fmean(others))

    def _changed_since(self, record: dict) -> list[str]:
        earlier = self._read_conditions(record)
        if earlier is None:
            return ["the way that rlvlm scores it"]
        changed = self.conditions.changed_since(earlier)
        return changed if record["metric"] == self.metric else ["trainer.best", *changed]

    def _read_conditions(self, record: dict) -> Conditions | None:
        """None if the record can't be trusted."""
        if (self.folder / CONDITIONS).is_file():
            return Conditions(**json.loads((self.folder / CONDITIONS).read_bytes()))
        # A stored run without that file left failed episodes unscored, and they now count.
        for line in read_lines(self.run / "metrics.jsonl"):
            all_scored = line["step"] == record["step"] and not line.get("val/unscored")
            if all_scored and (stored := Conditions.stored_in(self.run)):
                self._write(stored, self.folder)  # The files that tell are about to be replaced.
                return stored
        return None

    def _write(self, conditions: Conditions, folder: Path) -> None:
        replace_text(folder / CONDITIONS, [json.dumps(asdict(conditions), indent=1)])

    def _set_aside(self) -> None:
        places = (self.run / EARLIER / str(number) for number in itertools.count(1))
        place = next(path for path in places if not path.exists())
        place.parent.mkdir(exist_ok=True)
        self.folder.rename(place)
        warn(
            f"The record of trainer.best starts again, since this has changed: "
            f"{'; '.join(self._changed)}. The model that held it is kept in {place}"
        )
        self._changed = []
