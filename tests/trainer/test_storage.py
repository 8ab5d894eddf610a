"""`trainer.storage`, on a folder that stands in for the bucket. tests/e2e has a real S3 server."""

import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest

import rlvlm
from rlvlm.checksums import checksums
from rlvlm.data.media.loading import load_media
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow, TrainingError, UserError
from rlvlm.settings import Settings, TrainerSettings
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.run import storage as storage_module
from rlvlm.trainer.run.resume import keep_finished_model
from rlvlm.trainer.run.storage import Storage
from rlvlm.trainer.storage.checkpoint_format import State, saved
from rlvlm.trainer.storage.folder import whole_or_absent, write_settings
from rlvlm.trainer.storage.mirror import Mirror, Overtaken, TakenOver
from rlvlm.trainer.storage.remote import RemoteFolder
from tests.rows import image_row, picture, read_jsonl, write_jsonl
from tests.runs import command, comparable, metrics, stop_before, text_run


class Killed(BaseException):
    pass


class Dying(RemoteFolder):
    """It dies at one of its changes, and makes none after that."""

    def __init__(self, address, changes):
        super().__init__(str(address))
        self.left = iter(range(changes))

    def _change(self):
        if next(self.left, None) is None:
            raise Killed

    def _put(self, name, source):
        self._change()
        super()._put(name, source)

    def delete(self, name):
        self._change()
        super().delete(name)

    def delete_folder(self, name):
        self._change()
        super().delete_folder(name)


def advance(run, step, finishes=False):
    """Writes what a run has after a step. Every file of a folder holds the step's number."""
    run.mkdir(exist_ok=True)
    write_settings(Settings(), run)
    (run / "metrics.jsonl").write_text("".join(f'{{"step": {n + 1}}}\n' for n in range(step)))
    for old in saved(run):
        shutil.rmtree(old)
    with whole_or_absent(run / f"checkpoints/step_{step:06d}") as folder:
        (folder / "actor").mkdir()
        for name in (names := [".metadata", "a", "b"]):
            (folder / "actor" / name).write_text(str(step))
        fields = {"rows": 1, "bad_rows": [], "model": "", "dtype": "", "settings": {}}
        State(step, 0, files=checksums(folder / "actor", names), **fields).write(folder)
    for name, marker in [("best", "best.json"), *[("model", "config.json")] * finishes]:
        with whole_or_absent(run / name) as folder:
            for file in (marker, "shard-1", "shard-2"):
                (folder / file).write_text(str(step))


def fetched(bucket, folder, **changes):
    folder.mkdir(exist_ok=True)
    settings = Settings(trainer=TrainerSettings(storage=str(bucket), **changes))
    Storage(folder, settings, may_differ=not changes)
    return folder


def contents(folder):
    return sorted(path.read_text() for path in folder.iterdir())


def test_a_kill_at_any_moment_of_an_upload_leaves_a_whole_run(tmp_path):
    advance(tmp_path / "run", 1)
    Mirror(tmp_path / "run", RemoteFolder(str(tmp_path / "bucket"))).upload(keep_checkpoints=1)
    advance(tmp_path / "run", 2, finishes=True)
    outcomes = set()
    for changes in itertools.count():
        run, bucket = (
            shutil.copytree(tmp_path / name, tmp_path / f"{name}{changes}")
            for name in ("run", "bucket")
        )
        try:
            Mirror(run, Dying(bucket, changes)).upload(keep_checkpoints=1)
            break
        except Killed:
            pass
        copy = shutil.copytree(bucket, tmp_path / f"copy{changes}")
        new = fetched(copy, tmp_path / f"new{changes}")
        (step,) = (int(path.name[5:]) for path in saved(new))
        best = contents(new / "best")
        assert best in (["2"] * 3, [str(step)] * 3) and len(metrics(new)) >= step
        assert not (new / "model").exists() or contents(new / "model") == ["2"] * 3
        outcomes.add((step, best[0]))
        Mirror(run, RemoteFolder(str(bucket))).upload(keep_checkpoints=1)  # The machine came back.
        assert [path.name for path in (bucket / "checkpoints").iterdir()] == ["step_000002"]
        assert contents(bucket / "best") == contents(bucket / "model") == ["2"] * 3
        assert not (bucket / ".best.new").exists()
    assert outcomes == {(1, "1"), (1, "2"), (2, "2")}


def test_the_machine_that_is_further_on_wins_and_the_other_stops_writing(tmp_path):
    advance(first := tmp_path / "first", 1)
    (first / ".env").write_text("KEY=1")
    (stale := Mirror(first, RemoteFolder(str(bucket := tmp_path / "bucket")))).upload(2)
    advance(second := fetched(bucket, tmp_path / "second"), 5)
    Mirror(second, RemoteFolder(str(bucket))).upload(2)
    advance(first, 2)
    with pytest.raises(TakenOver):
        stale.upload(2)
    assert sorted(path.name[-1] for path in saved(bucket)) == ["1", "5"]
    assert saved(fetched(bucket, first))[0].name == "step_000005" and len(metrics(first)) == 5
    assert not (bucket / ".env").exists()
    (first / "checkpoints/step_000005/actor/a").write_text("damaged here")
    assert (saved(fetched(bucket, first))[0] / "actor/a").read_text() == "5"

    (bucket / "checkpoints/step_000005/actor/a").write_text("6")
    assert saved(fetched(bucket, tmp_path / "third"))[0].name == "step_000001"


def test_a_checkpoint_that_the_last_machine_finishes_during_a_takeover_stays(tmp_path):
    advance(first := tmp_path / "first", 1)
    (old := Mirror(first, RemoteFolder(str(bucket := tmp_path / "bucket")))).upload(1)
    advance(first, 2)
    with pytest.raises(Killed):
        Mirror(first, Dying(bucket, 14)).upload(1)
    assert (bucket / "checkpoints/step_000002/actor").exists()
    new = Mirror(fetched(bucket, tmp_path / "second"), RemoteFolder(str(bucket)))
    assert new.stored_checkpoints() == ["checkpoints/step_000001"]
    old._is_listed = False
    old.upload(1)
    with pytest.raises(Overtaken):
        new.upload(1)
    old.upload(1)  # It is still the writer.
    for name in ("third", "second"):
        again = fetched(bucket, tmp_path / name)
        assert saved(again)[0].name == "step_000002" and len(metrics(again)) == 2
    Mirror(again, RemoteFolder(str(bucket))).upload(1)


def test_a_finished_run_keeps_its_model_without_its_checkpoint(tmp_path):
    advance(run := tmp_path / "run", 1, finishes=True)
    Mirror(run, RemoteFolder(str(bucket := tmp_path / "bucket"))).upload(1)
    for folder in (run, bucket):
        (folder / "checkpoints/step_000001/actor/a").unlink()
    for folder in (fetched(bucket, tmp_path / "empty"), fetched(bucket, run)):
        assert contents(folder / "model") == ["1"] * 3 and (folder / "config.yaml").exists()


def test_a_run_that_went_on_never_shows_its_earlier_model_as_its_last(tmp_path):
    advance(run := tmp_path / "run", 1, finishes=True)
    Mirror(run, RemoteFolder(str(tmp_path / "bucket"))).upload(1)
    keep_finished_model(run)
    advance(run, 2, finishes=True)
    for changes in range(0, 40, 2):
        here, there = (
            shutil.copytree(tmp_path / name, tmp_path / f"{name}{changes}")
            for name in ("run", "bucket")
        )
        with suppress(Killed):
            Mirror(here, Dying(there, changes)).upload(1)
        if (there / "model/config.json").exists():
            assert contents(there / "model") == [str(len(metrics(there)))] * 3
    assert contents(there / "model") == ["2"] * 3

    # Another machine writes there, so this one no longer knows that the model is stored.
    Mirror(fetched(there, tmp_path / "laptop"), RemoteFolder(str(there))).upload(1)
    for changes in range(0, 60, 3):
        last, bucket = (shutil.copytree(f, f"{f}-{changes}") for f in (here, there))
        with suppress(Killed):
            Mirror(Path(last), Dying(bucket, changes)).upload(1)
        assert Mirror(Path(last), RemoteFolder(bucket)).is_stored("model")


def test_what_is_not_this_run_is_never_replaced(tmp_path):
    for name in ("one", "other"):
        advance(tmp_path / name, 1)
    Mirror(tmp_path / "one", RemoteFolder(str(tmp_path / "bucket"))).upload(2)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").touch()
    for address, message in (
        (tmp_path / "bucket", "it holds another run than"),
        (tmp_path / "data", "it holds other files, such as train.jsonl"),
        (tmp_path / "other/copy", "overlap"),
        (tmp_path / "data/train.jsonl/run", "can't be used"),
        ("s3://bucket/run?region=x", "has options"),
        ("s3://me:hunter2hunter2@bucket/run", r"me:\[redacted.*hold no key"),
        ("nonesuch://bucket/run", "fsspec can't open it"),
    ):
        with pytest.raises(UserError, match=message):
            fetched(address, tmp_path / "other")
    with pytest.raises(UserError, match="a run with other settings .trainer.steps was None"):
        fetched(tmp_path / "bucket", tmp_path / "empty", steps=9)


@pytest.mark.slow
def test_a_run_outlasts_an_outage_and_resumes_on_an_empty_disk(
    tiny, tmp_path, local, monkeypatch, capsys
):
    run = [*text_run(tiny, tmp_path), "trainer.steps=4", "trainer.save_every=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    run += [f"trainer.storage=file://{tmp_path}/bucket"]
    stop_before(3, run)
    shutil.rmtree(tmp_path / "run")

    put = RemoteFolder._put

    def failing(remote, name, source):
        if name.startswith("checkpoints/"):
            raise OSError("the server is down")
        put(remote, name, source)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="uploads the rest"):
        patch.setattr(RemoteFolder, "_put", failing)
        patch.setattr(storage_module, "UPLOAD_EVERY_S", 0.05)
        rlvlm.train([*run, "trainer.storage_wait_s=0"])
    said = capsys.readouterr().out
    assert "Resuming after step 2" in said and said.count("will be tried again: the server") == 1
    assert [path.name[-1] for path in saved(tmp_path / "bucket")] == ["2", "1"]
    assert "the server is down" in read_jsonl(tmp_path / "run/failures.jsonl")[0]["cause"]

    assert command("train", *run) == 2 and "finished run" in capsys.readouterr().err
    assert [path.name[-1] for path in saved(tmp_path / "bucket")] == ["4", "3"]
    assert comparable(metrics(tmp_path / "bucket")) == comparable(metrics(unbroken))
    weights = (path / "model/model.safetensors" for path in (tmp_path / "bucket", unbroken))
    assert len({path.read_bytes() for path in weights}) == 1

    shutil.rmtree(tmp_path / "run")
    rlvlm.train([*run, "trainer.steps=5"])
    assert (tmp_path / "bucket/finished/step_000004/model/config.json").exists()
    assert len(metrics(tmp_path / "bucket")) == 5 and (tmp_path / "bucket/model").exists()


@pytest.fixture
def uploaded(tmp_path):
    """Gives the address of a copy of `tmp_path`, in fsspec's file system in memory."""
    memory = fsspec.filesystem("memory")
    yield lambda: memory.put(f"{tmp_path}/", "/bucket/set", recursive=True) or "memory://bucket/set"
    memory.rm("/bucket", recursive=True)


def test_data_and_its_images_are_read_from_an_address(tmp_path, uploaded):
    import datasets

    (tmp_path / "parts").mkdir()
    write_jsonl(tmp_path / "parts/a.jsonl", [image_row(1)])
    picture(2).save(tmp_path / "two 2.png")
    rows = [
        {"prompt": "Q", "images": [name]}
        for name in ("../two 2.png", "no.png", "s3://x/y", "../../../y")
    ]
    (tmp_path / "parts/b.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rows = datasets.Dataset.from_list([{"prompt": "Saved"}])
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    address, settings = uploaded(), DataSettings()

    def opened(name):
        return open_rows(f"{address}/{name}", settings, "data.train")

    rows = opened("parts/*.jsonl")
    for index, seed in ((0, 1), (1, 2)):
        assert load_media(rows[index], settings).images[0].tobytes() == picture(seed).tobytes()
    for index, cause in ((2, "parts/no.png.* doesn't exist"), (3, "data.allow_urls"), (4, "URL")):
        with pytest.raises(BadRow, match=cause):
            load_media(rows[index], settings)
    assert rows.where(1) == f"row 1 ({address}/parts/b.jsonl, line 1)"
    assert opened("saved@train")[0].prompt == "Saved" and len(opened("**/a.jsonl")) == 1
    for name, cause in (("*.csv", "no file matches"), ("c.csv", "no such"), ("parts", "a glob")):
        with pytest.raises(UserError, match=f"data.train: {address}.*{cause}"):
            opened(name)
