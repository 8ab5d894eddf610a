"""Sends metrics and sample tables to TensorBoard, Weights & Biases and MLflow."""

import base64
import html
import io
import math
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from rlvlm.console import warn
from rlvlm.errors import UserError
from rlvlm.redaction import redact, redact_settings
from rlvlm.settings import Settings, flat

Samples = list[dict[str, Any]]
COLUMNS = ["row", "prompt", "answer", "completion", "reward", "failure"]


class TensorBoard:
    def __init__(self, settings: Settings, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # `purge_step` hides the steps that a resumed run does again.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            if name != "step" and math.isfinite(value):
                self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def table(self, step: int, kind: str, samples: Samples) -> None:
        rows = [COLUMNS, *(row for sample in samples for row in _rows(sample))]
        # TensorBoard reads text as Markdown, which leaves a block of HTML alone.
        cells = ("".join(f"<td><pre>{html.escape(str(v))}</pre></td>" for v in row) for row in rows)
        table = "".join(f"<tr>{row}</tr>" for row in cells)
        self.writer.add_text(f"samples/{kind}", f"<table>{table}</table>", step)

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    """The project, entity and mode come from its own WANDB_* variables."""

    def __init__(self, settings: Settings, folder: Path, first_step: int) -> None:
        import wandb

        self.wandb, kept = wandb, folder / "wandb/id"
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        # Its metadata has the command line, and so any secret that was given there.
        has_secret = any(redact(argument) != argument for argument in sys.argv)
        hidden: dict[str, Any] = {"x_disable_meta": True} if has_secret else {}
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rlvlm"),
            name=os.environ.get("WANDB_NAME", folder.name),
            id=kept.read_text(),
            resume="allow",
            dir=folder,
            config=redact_settings(asdict(settings)),
            settings=wandb.Settings(console="off", quiet=True, login_timeout=60, **hidden),
        )
        # W&B's step counter can't go back on a resume, so curves are drawn against ours.
        self.run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({**values, "step": step})

    def table(self, step: int, kind: str, samples: Samples) -> None:
        table = self.wandb.Table(columns=["picture", *COLUMNS])
        for sample in samples:
            picture = None
            if sample["media"]:
                file = io.BytesIO(base64.b64decode(sample["media"][0][0]))
                picture = self.wandb.Image(Image.open(file))
            for row in _rows(sample):
                table.add_data(picture, *row)
        self.run.log({f"samples/{kind}": table, "step": step})

    def close(self) -> None:
        self.run.finish()


class MLflow:
    """The server and the experiment come from its own MLFLOW_* variables."""

    def __init__(self, settings: Settings, folder: Path, first_step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        (home := folder / "mlflow").mkdir(exist_ok=True)
        server, kept = os.environ.get("MLFLOW_TRACKING_URI"), home / "id"
        self.mlflow = mlflow
        self.client = client = mlflow.MlflowClient(server or f"sqlite:///{home / 'mlflow.db'}")
        if not kept.exists():
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "rlvlm")
            found, files = client.get_experiment_by_name(name), None if server else home.as_uri()
            experiment = found.experiment_id if found else client.create_experiment(name, files)
            run = client.create_run(experiment, run_name=folder.name).info.run_id
            pairs = flat(redact_settings(asdict(settings)))
            client.log_batch(run, params=[mlflow.entities.Param(_key(k), str(v)) for k, v in pairs])
            kept.write_text(run)
        self.run = kept.read_text()
        client.update_run(self.run, "RUNNING")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self.mlflow.entities.Metric
        finite = [(k, v) for k, v in values.items() if k != "step" and math.isfinite(v)]
        self.client.log_batch(self.run, [metric(_key(k), float(v), now, step) for k, v in finite])

    def table(self, step: int, kind: str, samples: Samples) -> None:
        table = {"columns": COLUMNS, "data": [row for sample in samples for row in _rows(sample)]}
        self.client.log_dict(self.run, table, f"samples/{kind}/step_{step:06d}.json")

    def close(self) -> None:
        self.client.set_terminated(self.run)


TRACKERS: dict[str, Any] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        found = find_spec(name)
        if not (found and found.origin):  # A folder of logs with that name has no origin.
            raise UserError(f"trainer.trackers needs {name}: pip install '.[{name}]' in the clone.")


class Trackers:
    """One that fails is dropped with a warning. `metrics.jsonl` still has everything."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self._open: dict[str, Any] = {}

    def open(self, first_step: int) -> None:
        self.close()
        for name in dict.fromkeys(self.settings.trainer.trackers):
            with self._dropped_on_failure(name):
                self._open[name] = TRACKERS[name](self.settings, self.folder, first_step)

    def log(self, method: str, *args: Any) -> None:
        for name, tracker in list(self._open.items()):
            with self._dropped_on_failure(name):
                getattr(tracker, method)(*args)

    def close(self) -> None:
        self.log("close")
        self._open.clear()

    @contextmanager
    def _dropped_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            warn(f"Training goes on without {name}, which failed: {type(error).__name__}: {error}")


def _key(name: str) -> str:
    """MLflow takes a name for a path, and a source's name may be anything."""
    return "/".join(re.sub(r"[^\w .-]|^\.+$|^$", "_", part) for part in name.split("/"))[:250]


def _rows(sample: dict[str, Any]) -> list[list[Any]]:
    about = [sample["row"], sample["prompt"], sample["answer"]]
    completions = sample["completions"]
    return [[*about, done["text"], done["reward"], done["failure"]] for done in completions]
