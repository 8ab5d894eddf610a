"""`trainer.storage`: fetches a run that is further on there, and uploads while training goes on."""

import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rlvlm.addresses import explained, is_address
from rlvlm.console import duration, say, warn
from rlvlm.errors import TrainingError, UserError
from rlvlm.progress import doing
from rlvlm.settings import Settings
from rlvlm.trainer.run import resume
from rlvlm.trainer.storage.checkpoint_format import Damaged, read_state, saved, verify
from rlvlm.trainer.storage.folder import SETTINGS_HEADER, read_settings
from rlvlm.trainer.storage.mirror import Mirror, Overtaken, TakenOver, step_of
from rlvlm.trainer.storage.paths import local_path
from rlvlm.trainer.storage.remote import RemoteFolder

#: The pause after an upload or a failure, unless a checkpoint comes sooner.
UPLOAD_EVERY_S = 10.0
WARN_EVERY_S = 300.0
_SETTINGS = "config.yaml"


class Storage:
    def __init__(self, folder: Path, settings: Settings, may_differ: bool = True) -> None:
        """Makes the local folder hold the run as far as it has come, or raises UserError.

        A stored run `may_differ` from the settings if the user has named the folder to go on in.
        """
        self._folder, self._settings = folder, settings.trainer
        self._name = f"trainer.storage={settings.trainer.storage}"
        #: Gets the cause of each upload that fails.
        self.on_failure: Callable[[str], None] = lambda _: None
        self._thread: threading.Thread | None = None
        self._wake, self._is_ending = threading.Event(), False
        self._error: TrainingError | None = None
        self._failing_since: float | None = None
        self._warned_at = self._ending_since = 0.0
        address = self._address()
        try:
            with doing("reading trainer.storage"):
                self._remote = remote = RemoteFolder(address)
                # A write shows an outage or a wrong key, which a listing may take for emptiness.
                remote.write(probe := f".probe-{uuid.uuid4().hex}", b"")
                remote.delete(probe)
                self._mirror = Mirror(folder, remote)
                stored = self._stored_settings()
                is_further_on = stored is not None and self._is_further_on()
            if stored and not may_differ and (changed := resume.changes(stored, settings)):
                raise UserError(
                    f"it holds a run with other settings ({'; '.join(changed.values())}). Change "
                    "the address, or to go on with that run, add trainer.output_dir."
                )
            if is_further_on:
                with doing("downloading the run"):
                    self._download()
        except UserError as error:
            raise UserError(f"{self._name}: {error}") from None
        except Exception as error:  # fsspec's file systems share no narrower class.
            raise UserError(f"{self._name} can't be used: {explained(error)}") from error
        if not is_further_on and read_settings(folder) and (folder / "model").exists():
            self.start()  # Its last upload may have failed, and it may not train again.
            self.finish()

    @property
    def checkpoint_in_use(self) -> Path | None:
        return self._mirror.in_use

    def start(self) -> None:
        """From now on, this machine is the storage's writer."""
        if not self._thread:
            self._is_ending = False
            self._thread = threading.Thread(target=self._keep_uploading, daemon=True)
            self._thread.start()

    def upload_soon(self) -> None:
        self._wake.set()

    def check(self) -> None:
        if self._error:
            raise self._error

    def finish(self, waits: bool = True) -> None:
        """Returns once everything is uploaded, or raises TrainingError."""
        if not (thread := self._thread):
            return
        self._ending_since, self._is_ending = time.monotonic(), True
        self._wake.set()
        try:
            if waits:
                with doing("uploading"):
                    thread.join()
                self.check()
                say(f"Everything is uploaded to {self._settings.storage}")
        finally:
            self._thread = None
            if thread.is_alive():
                self._remote.cancelled.set()

    def _keep_uploading(self) -> None:
        while not self._remote.cancelled.is_set():
            self._wake.clear()
            is_last = self._is_ending
            try:
                self._mirror.upload(self._settings.keep_checkpoints)
            except TakenOver:
                self._error = TrainingError(
                    f"Another machine has begun to write to {self._name}, so this one has stopped. "
                    f"What it had done is in {self._folder}."
                )
                return
            except Overtaken:
                self._error = TrainingError(
                    f"Another machine stored more of this run in {self._name} while this one was "
                    "starting, so this one has stopped. The same command goes on from there."
                )
                return
            except Exception as error:  # Whatever it is, training must go on.
                if self._remote.cancelled.is_set() or not self._may_try_again(error):
                    return
            else:
                if self._failing_since is not None:
                    seconds, self._failing_since = time.monotonic() - self._failing_since, None
                    say(f"Uploads work again, after {duration(seconds)}. Nothing was lost.")
                if is_last:
                    return
            self._wake.wait(UPLOAD_EVERY_S)

    def _may_try_again(self, error: Exception) -> bool:
        cause, now = explained(error), time.monotonic()
        if self._failing_since is None:
            self._failing_since, self._warned_at = now, now - WARN_EVERY_S
        if now - self._warned_at >= WARN_EVERY_S:
            self._warned_at = now
            warn(f"An upload to {self._name} failed, and will be tried again: {cause}")
        with suppress(OSError):  # The local disk may be the cause.
            self.on_failure(cause)
        waited = now - max(self._ending_since, self._failing_since)
        if self._is_ending and waited >= self._settings.storage_wait_s:
            self._error = TrainingError(
                f"The last upload to {self._name} still fails (trainer.storage_wait_s): {cause}\n"
                f"Keep {self._folder}, which has everything. The same command uploads the rest."
            )
        return self._error is None

    def _address(self) -> str:
        address = str(self._settings.storage)
        if "?" in address:
            raise UserError(f"{self._name} has options. Give those as environment variables.")
        if is_address(address) and not address.startswith("file://"):
            return address
        path = local_path(address.removeprefix("file://"), "trainer.storage").resolve()
        if path.is_relative_to(here := self._folder.resolve()) or here.is_relative_to(path):
            raise UserError(f"{self._name} and trainer.output_dir={self._folder} overlap.")
        return str(path)

    def _stored_settings(self) -> dict[str, Any] | None:
        """None if it holds no run yet. Nothing but this run's is ever replaced, on either side."""
        mirror = self._mirror
        if not mirror.stored_files:
            return None
        text = self._remote.read(_SETTINGS) or b""
        has_settings = text.startswith(SETTINGS_HEADER.encode())
        if not (has_settings or mirror.owner):
            raise UserError(
                f"it holds other files, such as {mirror.stored_files[0]}. Give each run a folder "
                "of its own there."
            )
        is_used = any((self._folder / name).exists() for name in (*resume.OUTPUTS, *resume.RECORDS))
        if is_used and (not mirror.run_id or mirror.run_id != mirror.owner.get("run")):
            raise UserError(
                f"it holds another run than trainer.output_dir={self._folder} does. To resume the "
                "stored run, give an empty trainer.output_dir. For this one, change the address."
            )
        mirror.run_id = mirror.owner.get("run")
        return yaml.safe_load(text) if has_settings else None

    def _is_further_on(self) -> bool:
        stored = [*map(step_of, self._mirror.stored_checkpoints()), -1][0]
        local = [*(step_of(path.name) for path in saved(self._folder)), -1][0]
        is_finished = (self._folder / "model").exists()
        if local == stored >= 0 and not is_finished and _damage(saved(self._folder)[0]):
            return True
        is_ahead = (stored, self._mirror.is_stored("model")) > (local, is_finished)
        return is_ahead or read_settings(self._folder) is None

    def _download(self) -> None:
        """The settings come last, so that a download that was cut short is done again."""
        say(f"Downloading the run from {self._settings.storage}")
        mirror = self._mirror
        if read_settings(self._folder):
            resume.keep_finished_model(self._folder)
            (self._folder / _SETTINGS).unlink()
        mirror.download_results(last=[_SETTINGS])
        for name in (checkpoints := mirror.stored_checkpoints()):
            mirror.download_folder(name)
            if not (damage := _damage(self._folder / name)):
                break
            shutil.rmtree(self._folder / name)
            warn(f"{damage} It is so in {self._name} too.")
        if checkpoints and not (saved(self._folder) or mirror.is_stored("model")):
            raise UserError("no whole checkpoint is left there. Change the address to start again.")
        for name in ("adapter", "model"):
            mirror.download_folder(name)
        mirror.download_files([_SETTINGS])
        if (self._folder / "model").exists():
            say(f"The run had ended. It is now in {self._folder}, with its model.", "bold")


def _damage(checkpoint: Path) -> Damaged | None:
    try:
        verify(checkpoint, read_state(checkpoint))
    except Damaged as error:
        return error
    return None
