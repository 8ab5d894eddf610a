"""Saves a run's checkpoints, prunes them, and finds the one to resume from."""

import pickle
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlvlm.console import say, warn
from rlvlm.errors import UserError
from rlvlm.progress import doing
from rlvlm.redaction import redact_settings
from rlvlm.settings import NO_TRUNCATION, Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run.drift import drift, record_inputs
from rlvlm.trainer.run.resume import REVISIONS, changes
from rlvlm.trainer.run.saving import Saving
from rlvlm.trainer.run.storage import Storage
from rlvlm.trainer.storage.checkpoint_format import (
    LOOP_STATE,
    Damaged,
    LoopState,
    Progress,
    State,
    moved_position,
    read_state,
    saved,
    unpickling,
    verify,
)
from rlvlm.trainer.storage.folder import replace_bytes
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.training.client import TrainingClient

# The stored weights, moments and data position are valid only while these stay the same.
BINDING = ("model.lora.", "model.freeze_", "actor.engine", "trainer.seed", "data.shuffle")


class Checkpoints:
    def __init__(
        self,
        run: Path,
        settings: Settings,
        inputs: Inputs,
        own_loop: bool = False,
        storage: Storage | None = None,
    ) -> None:
        """Raises UserError if the run's last checkpoint doesn't go with these settings."""
        self.run, self.settings, self.own_loop = run, settings, own_loop
        self._storage = storage
        self.inputs, self.model = inputs, inputs.spec.source.fingerprint()
        self.data = inputs.data.get("data.train")
        self.rows = len(self.data.rows) if self.data else 0
        #: The last whole checkpoint.
        self.last: tuple[Path, State] | None = None
        #: That checkpoint's.
        self.loop_state = LoopState()
        #: The one that is being written, and its loop's state.
        self._saving: Saving | None = None
        self._saving_state = LoopState()
        #: Newer ones that can't be used. They are moved aside once another is found to be whole.
        self._damaged: dict[Path, Damaged] = {}
        self._is_verified = False
        self._choose()

    @property
    def progress(self) -> Progress:
        state = self.last[1] if self.last else Progress(0, 0)
        return Progress(state.step, state.position, state.source_state)

    def verify(self, actor: TrainingClient) -> None:
        """Has the ranks check the files, and goes back to an earlier checkpoint if it must."""
        while self.last and not self._is_verified:
            try:
                with doing("checking the checkpoint"):
                    verify(*self.last, lambda folder, names: wait(actor.checksums(folder, names)))
                break
            except Damaged as error:
                self._damaged[self.last[0]] = error
                self._choose()
        self._is_verified = True
        while self._damaged:
            folder, cause = self._damaged.popitem()
            aside = folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))
            warn(f"{cause} It is now {aside.name}, and an earlier one is used.")

    def restore(self, actor: TrainingClient) -> None:
        if self.last:
            say(f"Resuming after step {self.progress.step}, from {self.last[0]}")
            with doing("loading the checkpoint"):
                wait(actor.load_checkpoint(self.last[0] / "actor", self.progress.step))

    def users_state(self) -> Any:
        """What `session.state` was at the last checkpoint."""
        if not (self.last and self.loop_state.pickled):
            return None
        with unpickling(self.last[0] / LOOP_STATE):
            return pickle.loads(self.loop_state.pickled)

    def has_step(self, step: int) -> bool:
        """Also if it is still being written."""
        if self._saving:
            return self._saving.step == step
        return self.last is not None and self.progress.step == step

    def save(self, progress: Progress, actor: TrainingClient, loop_state: LoopState) -> None:
        """Returns once training may go on. `settle` waits until the checkpoint is whole."""
        newest = self._saving_state if self._saving else self.loop_state
        if self.has_step(progress.step) and loop_state == newest:
            return
        self.settle()
        if not self.has_step(progress.step):
            with doing("saving a checkpoint"):
                self._begin(progress, actor, loop_state)
        elif self.last:  # The weights are there already.
            replace_bytes(self.last[0] / LOOP_STATE, [loop_state.encoded()])
            self.loop_state = loop_state
            self._upload_soon()

    def settle(self, waits: bool = True) -> None:
        """Raises the error of one that could not be written."""
        if (saving := self._saving) and (waits or saving.has_ended):
            try:
                with doing("saving a checkpoint"):
                    saving.result()
            finally:
                self._saving = None if saving.has_ended else saving

    def abandon(self) -> None:
        if self._saving:
            self._saving.abandon()
            self._saving = None

    def prune(self) -> None:
        """One that is being uploaded stays, or a slow upload might never finish any."""
        in_use = self._storage and self._storage.checkpoint_in_use
        if keep := self.settings.trainer.keep_checkpoints:
            for old in saved(self.run)[keep:]:
                if old != in_use:  # Renamed first, so that no half is left in view.
                    old.rename(old.with_name(f".{old.name}.partial"))
        for leftover in self.run.glob("checkpoints/.step_*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _begin(self, progress: Progress, actor: TrainingClient, loop_state: LoopState) -> None:
        def add_files(partial: Path) -> None:
            record_inputs(partial, self.inputs)
            if loop_state != LoopState():
                (partial / LOOP_STATE).write_bytes(loop_state.encoded())

        def on_saved(folder: Path, state: State) -> None:
            self.last, self.loop_state = (folder, state), loop_state
            self.prune()
            self._upload_soon()

        state = State(
            **asdict(progress),
            rows=self.rows,
            bad_rows=sorted(self.data.bad) if self.data else [],
            model=self.model,
            dtype=str(actor.setup.dtype).removeprefix("torch."),
            settings=redact_settings(asdict(self.settings)),
            files={},
        )
        folder = self.run / f"checkpoints/step_{progress.step:06d}"
        self._saving_state = loop_state
        self._saving = Saving(folder, state, actor, add_files, on_saved)

    def _upload_soon(self) -> None:
        if self._storage:
            self._storage.upload_soon()

    def _choose(self) -> None:
        """The newest that isn't known to be damaged. The ranks will check its large files."""
        self.last = None
        for folder in (folder for folder in saved(self.run) if folder not in self._damaged):
            try:
                self._require_fit(folder, state := read_state(folder))
                _require_loop_state(folder, state)
            except Damaged as error:
                self._damaged[folder] = error
            else:
                self._resume_from(folder, state)
                return
        if self._damaged:
            causes = "\n".join(map(str, self._damaged.values()))
            raise UserError(f"{causes}\nNo whole one is left. Choose another trainer.output_dir.")

    def _resume_from(self, folder: Path, state: State) -> None:
        settings, inputs, rows = self.settings, self.inputs, self.rows
        self.loop_state = self._resumed_loop_state(folder, state)
        if self.data:
            self.data.recheck(inputs.encoder, [row for row in state.bad_rows if row < rows])
        for change in changes(state.settings, settings).values():
            say(f"Changed since the checkpoint: {change}")
        for change in drift(folder, state, inputs):
            warn(f"Changed since the checkpoint: {change}")
        if (
            "min_p" not in state.settings["rollout"]
            and settings.rollout.truncation != NO_TRUNCATION
        ):
            warn(
                "The checkpoint's release trained on every token's probability. From here on, "
                "the actor trains on what rollout.top_p and rollout.top_k leave."
            )
        position = moved_position(state.position, state.rows, rows)
        self.last = folder, replace(state, rows=rows, position=position)

    def _resumed_loop_state(self, folder: Path, state: State) -> LoopState:
        stored = LoopState.read(folder)
        weights = tuple((moved_position(at, state.rows, self.rows), w) for at, w in stored.weights)
        if state.settings["data"].get("weights") != self.settings.data.weights:
            weights = ()  # The user's edit wins.
        # A run that was stopped first gets its model. Starting it after that means to go on.
        models = self.run / "model", self.run / "finished" / folder.name
        is_stopped = stored.is_stopped and not any(path.exists() for path in models)
        return replace(stored, weights=weights, is_stopped=is_stopped)

    def _require_fit(self, folder: Path, state: State) -> None:
        differences = changes(state.settings, self.settings)
        causes = [change for key, change in differences.items() if key.startswith(BINDING)]
        if not self.inputs.spec.source.matches(state.model):
            path, earlier = self.settings.model.path, state.settings["model"]["path"]
            causes.append(f"model.path={path} isn't the model that was at {earlier}")
        for key in REVISIONS:
            earlier, now = state.settings["model"].get(key), getattr(self.settings.model, key)
            if earlier and now and earlier != now and state.model == self.model:
                causes.append(f"model.{key} was {earlier} and is now {now}")
        if state.rows != self.rows and "data.train" in differences:  # Not just mended.
            causes.append(f"data.train had {state.rows} rows and now has {self.rows}")
        weights = state.settings["data"].get("weights") or ()
        if len(weights) != len(self.settings.data.weights or ()):
            causes.append(differences["data.weights"])  # Each weight has a place in its rows.
        if state.step > (self.settings.trainer.steps or state.step) and not self.own_loop:
            causes.append(f"it is past trainer.steps={self.settings.trainer.steps}")
        if causes:
            raise UserError(
                f"The checkpoint {folder} can't be resumed: {'; '.join(causes)}. "
                "Change that back, or choose another trainer.output_dir."
            )


def _require_loop_state(folder: Path, state: State) -> None:
    """If it can't be read, raises Damaged where the actor's files are damaged too."""
    try:
        LoopState.read(folder)
    except UserError:
        verify(folder, state)
        raise
