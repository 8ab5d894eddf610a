"""Copies a run's folder to `trainer.storage` and back, so that a kill at any moment loses nothing.

Object stores can't rename a folder. So a checkpoint or a model counts as stored only once its
marker is there: the one file that is uploaded last, and deleted first. A folder that replaces a
stored one goes to a second name first, so that one of the two is always whole.
"""

import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from rlvlm.errors import TrainingError
from rlvlm.trainer.storage.checkpoint_format import LOOP_STATE, saved
from rlvlm.trainer.storage.folder import BEST, BEST_RECORD, replace_text, whole_or_absent
from rlvlm.trainer.storage.remote import RemoteFolder

#: In storage: which run it holds, and which local folder is its writer.
OWNER = ".rlvlm-run.json"
#: In the local folder: the same, and the size and time that each file had when it was uploaded.
LEDGER = ".uploaded.json"
FILES_AT_ONCE = 4
_METRICS = "metrics.jsonl"
_MARKERS = {
    re.compile(r"checkpoints/step_\d+(?=/)"): "state.json",
    re.compile(rf"({BEST}|earlier_best/\d+)(?=/)"): BEST_RECORD,
    re.compile(r"(finished/[^/]+/)?model(?=/)"): "config.json",
    re.compile(r"(finished/[^/]+/)?adapter(?=/)"): "adapter_config.json",
}
#: What a run no longer has at its top once it goes on after its end.
_OF_A_FINISHED_RUN = ("model", "adapter")
#: A file's size and the time of its last change.
Stamp = list[int]


class TakenOver(TrainingError):
    """Another machine has begun to write to the same storage."""


class Overtaken(TrainingError):
    """Another machine has stored a checkpoint or a model since this one read the storage."""


class Mirror:
    def __init__(self, folder: Path, remote: RemoteFolder) -> None:
        """It reads what the storage holds."""
        self.folder, self.remote = folder, remote
        path = folder / LEDGER
        ledger = json.loads(path.read_bytes()) if path.exists() else {}
        #: The run that the local folder holds, if it has ever been stored.
        self.run_id: str | None = ledger.get("run")
        self._writer: str = ledger.get("writer") or uuid.uuid4().hex
        self.owner = self._read_owner()
        # What it says of the stored files holds only if nobody else has written since.
        is_ours = self.owner.get("writer") == self._writer or self.owner == ledger.get("owner")
        self._uploaded: dict[str, Stamp] = ledger.get("files", {}) if is_ours else {}
        #: The checkpoint that is being uploaded, which must not be deleted meanwhile.
        self.in_use: Path | None = None
        self._saved_ledger = ""
        self._list()
        self._found_at_start, self._has_claimed = self._milestones(), False

    @property
    def stored_files(self) -> list[str]:
        return [name for name in self._stored if _is_kept(name)]

    def stored_checkpoints(self) -> list[str]:
        """Those that are whole, the newest first."""
        folders = {_folder_of(name) for name in self._stored if name.startswith("checkpoints/")}
        return sorted(filter(self.is_stored, folders - {""}), key=step_of, reverse=True)

    def is_stored(self, folder: str) -> bool:
        return any(self._is_whole(place, folder) for place in (folder, _second_name(folder)))

    # Uploading

    def upload(self, keep_checkpoints: int | None) -> None:
        """Uploads all that has changed. After an error, calling it again goes on from there."""
        try:
            self._claim()
            self._upload_changes(keep_checkpoints)
        except BaseException:
            self._is_listed = False  # A request that failed may still have had its effect.
            raise
        finally:
            self.in_use = None
            self._save_ledger()

    def _claim(self) -> None:
        owner = self._read_owner()
        self.run_id = self.run_id or uuid.uuid4().hex
        ours = {"run": self.run_id, "writer": self._writer}
        if owner and owner not in (ours, self.owner):
            raise TakenOver
        if owner != ours:
            self._require_no_news()  # So that a machine which is still training is left alone.
            self._save_ledger()
            self.remote.write(OWNER, json.dumps(ours).encode())
        self.owner = ours
        if owner != ours or not (self._has_claimed and self._is_listed):
            self._require_no_news()
        self._has_claimed = True

    def _require_no_news(self) -> None:
        """Lists the files again. The last writer may have gone on while this machine started."""
        self._list()
        if not self._has_claimed and self._milestones() - self._found_at_start:
            raise Overtaken

    def _milestones(self) -> set[str]:
        return {*self.stored_checkpoints(), *filter(self.is_stored, ["model"])}

    def _require_claim(self) -> None:
        """Before a step that would harm a machine which has taken over during a long upload."""
        if self._read_owner() not in (self.owner, {}):
            raise TakenOver

    def _upload_changes(self, keep: int | None) -> None:
        """In such an order that what a checkpoint needs beside it is there before it is."""
        # Looked at first, so that the files that are listed below hold all of their steps.
        has_model = (self.folder / "model").exists()
        checkpoints = [f"checkpoints/{path.name}" for path in saved(self.folder)][:keep]
        self.in_use = self.folder / checkpoints[0] if checkpoints else None
        by_folder = defaultdict(list)
        for name in self._local_files():
            by_folder[_folder_of(name)].append(name)
        for folder in by_folder:
            if folder.startswith(("finished/", "earlier_best/")):
                self._upload_folder(folder)
        # A run that has gone on must not seem to have ended with the model of its earlier end.
        metrics = _stamp(self.folder / _METRICS)
        has_new_steps = metrics and metrics[0] != self._stored.get(_METRICS)
        for folder in _OF_A_FINISHED_RUN if (self.folder / "finished").exists() else ():
            if folder not in by_folder or has_new_steps:
                self._delete_place(_second_name(folder), folder)
                if self._is_whole(folder, folder):
                    self._delete_place(folder, folder)
        self._each(self._upload_file, [name for name in by_folder[""] if self._has_changed(name)])
        self._upload_folder(BEST)
        for folder in checkpoints:
            self.in_use = self.folder / folder
            is_new = self._upload_folder(folder)
            if folder == checkpoints[0] and self.is_stored(folder):
                self._prune(folder, keep, is_new)
        for folder in reversed(_OF_A_FINISHED_RUN) if has_model else ():
            self._upload_folder(folder)

    def _upload_folder(self, folder: str) -> bool:
        """Gives whether any of it is new. A folder that isn't here is left as it is stored."""
        stamps = {name: _stamp(self.folder / name) for name in self._local_files(folder)}
        marker, second = _marker(folder, folder), _second_name(folder)
        if marker not in stamps:
            return False
        changed = [name for name in stamps if stamps[name] != self._uploaded.get(name)]
        is_whole = self._is_whole(folder, folder)
        if is_whole and changed == [f"{folder}/{LOOP_STATE}"]:  # It is replaced by itself.
            self._upload_file(changed[0])
        elif changed or not is_whole:
            try:
                if is_whole:
                    self._delete_place(second, folder)
                    self._upload_to(second, folder, stamps)
                    self._delete_place(folder, folder)
                self._upload_to(folder, folder, stamps)
            except FileNotFoundError:
                if self._is_unchanged(stamps):
                    raise
                return False  # The run has replaced it meanwhile, and the next upload takes that.
        self._delete_place(second, folder)
        return any(name != f"{folder}/{LOOP_STATE}" for name in changed)

    def _upload_to(self, place: str, folder: str, stamps: dict[str, Stamp | None]) -> None:
        """`place` is the folder's own name, or its second. It has no marker yet."""
        marker = _marker(folder, folder)
        places = {name: place + name.removeprefix(folder) for name in stamps}
        for name in set(self._stored_in(place)) - set(places.values()):  # Of an earlier try.
            self._delete_file(name)
        missing = (n for n in stamps if n != marker and self._uploaded.get(places[n]) != stamps[n])
        self._each(lambda name: self._upload_file(name, places[name]), [*missing])
        content = (self.folder / marker).read_bytes()
        if not self._is_unchanged(stamps):
            raise FileNotFoundError(folder)
        self._require_claim()
        self.remote.write(places[marker], content)
        self._note(places[marker], stamps[marker])

    def _upload_file(self, name: str, place: str | None = None) -> None:
        stamp = _stamp(self.folder / name)  # Beforehand, so that a change meanwhile shows later.
        if stamp or _folder_of(name):
            self._uploaded.pop(place or name, None)
            self.remote.upload(self.folder / name, place or name)
            self._note(place or name, stamp)

    def _prune(self, newest: str, keep: int | None, is_new: bool) -> None:
        """One that is later than `newest` is damaged or another machine's. A new one ousts it."""
        whole = self.stored_checkpoints()
        kept = whole[whole.index(newest) :][:keep]
        stored = {_folder_of(name) for name in self._stored if name.startswith("checkpoints/")}
        for folder in stored - {"", *kept}:
            if is_new or step_of(folder) < step_of(newest):
                self._delete_place(folder, folder)
                self._delete_place(_second_name(folder), folder)

    def _delete_place(self, place: str, folder: str) -> None:
        if self._stored_in(place):
            self._require_claim()
            self._delete_file(_marker(place, folder))
            self.remote.delete_folder(place)
            for name in self._stored_in(place):
                self._forget(name)

    def _delete_file(self, name: str) -> None:
        self.remote.delete(name)
        self._forget(name)

    # Downloading

    def download_results(self, last: Collection[str]) -> None:
        """All but the checkpoints, the finished model and the files in `last`."""
        self.run_id = self.owner.get("run")
        self._save_ledger()
        folders = {_folder_of(name) for name in self._stored}
        for folder in sorted(folders - {"", *_OF_A_FINISHED_RUN}):
            if not folder.startswith("checkpoints/"):
                self.download_folder(folder)
        self.download_files(n for n in self.stored_files if not _folder_of(n) and n not in last)

    def download_files(self, names: Iterable[str]) -> None:
        def download(name: str) -> None:
            path = self.folder / name
            self.remote.download(name, partial := path.with_name(f".{path.name}.partial"))
            self._note(name, _stamp(partial.replace(path)))

        self._each(download, [name for name in names if name in self._stored])
        self._save_ledger()

    def download_folder(self, folder: str) -> None:
        """Does nothing unless it is whole."""
        places = (_second_name(folder), folder)
        if not (place := next((p for p in places if self._is_whole(p, folder)), None)):
            return
        names = [name.removeprefix(f"{place}/") for name in self._stored_in(place)]
        names = [name for name in names if _is_kept(name)]
        with whole_or_absent(self.folder / folder) as partial:
            self._each(lambda name: self.remote.download(f"{place}/{name}", partial / name), names)
        for name in names:
            self._note(f"{place}/{name}", _stamp(self.folder / folder / name))
        self._save_ledger()

    # What is where

    def _each(self, transfer: Callable[[str], None], names: Collection[str]) -> None:
        """Side by side. After an error, those that have not begun are dropped."""
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            try:
                for _ in threads.map(transfer, names):
                    pass
            except KeyboardInterrupt:
                self.remote.cancelled.set()
                raise

    def _list(self) -> None:
        self._stored, self._is_listed = self.remote.sizes(), True
        known = self._uploaded.items()
        self._uploaded = {name: s for name, s in known if self._stored.get(name) == s[0]}

    def _read_owner(self) -> dict[str, str]:
        return json.loads(self.remote.read(OWNER) or "{}")

    def _is_whole(self, place: str, folder: str) -> bool:
        return _marker(place, folder) in self._stored

    def _stored_in(self, place: str) -> list[str]:
        return [name for name in [*self._stored] if name.startswith(f"{place}/")]

    def _has_changed(self, name: str) -> bool:
        return _stamp(self.folder / name) != self._uploaded.get(name)

    def _is_unchanged(self, stamps: dict[str, Stamp | None]) -> bool:
        return all(_stamp(self.folder / name) == stamp for name, stamp in stamps.items())

    def _local_files(self, folder: str = "") -> list[str]:
        names = []
        for parent, folders, files in os.walk(self.folder / folder):
            start = Path(parent).relative_to(self.folder)
            folders[:] = [name for name in folders if _is_kept(f"{start / name}/file")]
            paths = (Path(parent, name) for name in files)
            names += [str(start / p.name) for p in paths if p.is_file() and not p.is_symlink()]
        return [*filter(_is_kept, names)]

    def _note(self, name: str, stamp: Stamp | None) -> None:
        if stamp:
            self._stored[name], self._uploaded[name] = stamp[0], stamp

    def _forget(self, name: str) -> None:
        self._stored.pop(name, None)
        self._uploaded.pop(name, None)

    def _save_ledger(self) -> None:
        ledger = {"run": self.run_id, "writer": self._writer, "owner": self.owner}
        if (text := json.dumps(ledger | {"files": self._uploaded})) != self._saved_ledger:
            replace_text(self.folder / LEDGER, [text])
            self._saved_ledger = text


def _folder_of(name: str) -> str:
    """The checkpoint or model that a file is a part of, also under its second name, or else ""."""
    name = re.sub(r"(^|/)\.([^/]+)\.new/", r"\1\2/", name, count=1)
    return next((found[0] for pattern in _MARKERS if (found := pattern.match(name))), "")


def _marker(place: str, folder: str) -> str:
    return f"{place}/{next(m for pattern, m in _MARKERS.items() if pattern.match(f'{folder}/'))}"


def _second_name(folder: str) -> str:
    path = PurePosixPath(folder)
    return str(path.with_name(f".{path.name}.new"))


def _is_kept(name: str) -> bool:
    """Hidden files are scratch or a user's secrets, except for one that a checkpoint needs."""
    *folders, last = name.split("/")
    if any(part.startswith(".") or ".damaged-" in part for part in folders):
        return False
    return not last.startswith(".") or last == ".metadata"


def step_of(checkpoint: str) -> int:
    return int(checkpoint.rpartition("_")[2])


def _stamp(path: Path) -> Stamp | None:
    try:
        seen = path.stat()
    except FileNotFoundError:
        return None
    return [seen.st_size, seen.st_mtime_ns]
