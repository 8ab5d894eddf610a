"""A scan that is remembered, or spread over processes, finds what a first scan in one does."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import zlib
from contextlib import ExitStack, contextmanager

import datasets
import psutil
import pytest

import rlvlm
from rlvlm.chat.prompts import PromptEncoder
from rlvlm.data.media import references
from rlvlm.data.readers.sources import open_rows
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.inputs import examiners, scan_cache
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.inputs.examiners import Examiners
from rlvlm.trainer.inputs.preflight import open_inputs
from tests.conftest import ROOT, extra
from tests.rows import image_row, picture, text_row, video_row, write_jsonl
from tests.runs import stop_before, text_run

LONG, MISSING, NOT_A_ROW = 3, 4, 5


@pytest.fixture
def run(tiny, tmp_path):
    rows = [text_row() | {"data_source": "words"}, image_row(), video_row()]
    rows += [{"prompt": "x" * 200}, text_row() | {"images": ["later.png"]}, {"answer": 1}]
    write_jsonl(tmp_path / "rows.jsonl", rows + numbered(40))
    return [
        f"model.path={tiny('qwen3_vl')}",
        f"data.train={tmp_path}/rows.jsonl",
        f"trainer.output_dir={tmp_path}/run",
        "data.max_prompt_tokens=150",
        "data.on_bad_row=skip",
        "check.engines=false",
        "rollout.max_tokens=6",
    ]


@pytest.fixture
def examined(monkeypatch):
    """The rows that the driver itself has read."""
    indices, here = [], Examiners._here

    def noting(self, work, index, *rest):
        indices.append(index)
        here(self, work, index, *rest)

    monkeypatch.setattr(Examiners, "_here", noting)
    return indices


@pytest.fixture
def scan(run, tmp_path, examined, monkeypatch):
    """Gives all that a start learns of its rows. A `first` one has nothing to recall."""

    def scan(*more, seconds=math.inf, first=False, rows=None):
        examined.clear()
        with monkeypatch.context() as patch, opened([*run, *more], tmp_path, rows) as inputs:
            if first:
                patch.setattr(scan_cache.ScanCache, "recall", lambda *_: (0, []))
                patch.setattr(scan_cache.ScanCache, "keep", lambda *_: None)
            inputs.scan(seconds)
        found = vars(inputs.data["data.train"])
        names = ("sources", "modalities", "examples", "most_media", "answered")
        ordered = {"bad": [*found["bad"].items()], "digests": found["digests"].tolist()}
        return {name: found[name] for name in names} | ordered

    return scan


@contextmanager
def opened(overrides, folder, rows=None):
    settings = compose(overrides)
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlvlm.trainer.inputs.preflight.Scorer", NoRewards)
        yield open_inputs(settings, {"data.train": rows or settings.data.train}, folder, cleanup)


class NoRewards(ExitStack):
    """Saves starting their processes."""

    served, rewards = {}, []

    def __init__(self, *_):
        super().__init__()

    def wait_until_loaded(self):
        pass


def numbered(count):
    return [text_row() | {"prompt": f"Name {index}."} for index in range(count)]


def bad(found):
    return [index for index, _ in found["bad"]]


def replace_unnoticed(path, old, new):
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_a_second_scan_reads_only_the_row_whose_file_was_missing(scan, examined, tmp_path):
    found = scan()
    assert bad(found) == [LONG, MISSING, NOT_A_ROW] and {*found["sources"]} == {"words", "rows"}
    assert found["modalities"] == {"text": 41, "image": 1, "video": 1}
    size = (tmp_path / "images1_0.png").stat().st_size  # Stored checkpoints hold such digests.
    assert found["digests"][1][0] == zlib.crc32(b"'What is this?'('images1_0.png', %d)" % size)
    assert scan() == found and examined == [MISSING]


def test_changed_mended_and_removed_media_are_noticed(scan, examined, tmp_path):
    scan()
    replace_unnoticed(tmp_path / "images1_0.png", b"PNG", b"GNP")
    (tmp_path / "videos2_0_3.png").unlink()
    picture(0).save(tmp_path / "later.png")
    found = scan()
    assert examined == [1, 2, MISSING] and bad(found) == [1, 2, LONG, NOT_A_ROW]
    replace_unnoticed(tmp_path / "images1_0.png", b"GNP", b"PNG")
    assert 1 not in bad(found := scan()) and found == scan(first=True)


def test_an_edit_that_keeps_the_files_size_and_time_is_noticed(scan, tmp_path):
    before = scan(seconds=0)
    replace_unnoticed(tmp_path / "rows.jsonl", b'"prompt": "Name 7', b'"prumpt": "Name 7')
    assert bad(scan(seconds=0)) == [*bad(before), 13]


def test_removing_a_row_leaves_the_other_chunks_as_they_were():
    def contents(rows):
        return [chunk.content for chunk in open_rows(rows, DataSettings(), "data.train").chunks()]

    before, after = contents(rows := numbered(5000)), contents(rows[1:])
    assert len(before) > 5 and before[0] != after[0] and before[-4:] == after[-4:]


def test_settings_templates_and_model_files_are_part_of_the_key(scan, tiny, tmp_path):
    (template := tmp_path / "prompt.jinja").write_text("{{ content }}")
    model = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    own = f"model.path={model}", f"data.prompt_template={template}"
    assert LONG in bad(scan(*own)) and LONG not in bad(scan(*own, "data.max_prompt_tokens=300"))
    template.write_text("{{ content[:9] }}")
    assert LONG not in bad(scan(*own))
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 50
    (model / "config.json").write_text(json.dumps(config))
    assert 2 in bad(scan(*own))


def test_tokenising_is_not_repeated_unless_it_is_given_more_time(scan, examined):
    assert LONG not in bad(scan(seconds=1e-9))
    assert LONG not in bad(scan(seconds=1e-9)) and examined == [MISSING]
    assert LONG in bad(scan(seconds=1e9))


def test_a_failed_fetch_is_not_remembered(scan, tmp_path, monkeypatch):
    def refuse(url, settings):
        raise BadRow("can't be fetched")

    rows = [text_row(), text_row() | {"image": "https://example.invalid/a.png"}]
    monkeypatch.setattr(references, "_download", refuse)
    assert bad(scan(rows=rows)) == [1]
    monkeypatch.setattr(
        references, "_download", lambda *_: (tmp_path / "images1_0.png").read_bytes()
    )
    assert bad(scan(rows=rows)) == []


def test_rows_from_python_are_known_by_their_content(scan, examined):
    rows = [image_row(), text_row() | {"images": []}]
    for make in (list, datasets.Dataset.from_list):
        found = scan(rows=make(rows))
        assert scan(rows=make(rows)) == found and examined == []
        assert scan(rows=make([image_row(1), rows[1]]))["digests"] != found["digests"]
    unpicklable = [text_row(), text_row() | {"judge": lambda: 1}]
    assert scan(rows=unpicklable) == scan(rows=unpicklable) and examined == [1]


def test_a_damaged_or_unwritable_cache_only_costs_time(scan, own_cache):
    found = scan(seconds=0)
    (file,) = {*own_cache.glob("scans/*")}
    for content in (file.read_bytes()[:-9], zlib.compress(b"[0, [[1]]]")):
        file.write_bytes(content)
        assert scan(seconds=0) == found
    shutil.rmtree(own_cache)
    own_cache.touch()
    assert scan(seconds=0) == found


def test_the_cache_forgets_what_was_used_longest_ago(scan, examined, own_cache, monkeypatch):
    monkeypatch.setattr(scan_cache, "MOST_BYTES", 2 * 4096)
    for count in (1, 2, 1, 3, 1):
        scan(rows=numbered(count))
    assert examined == [] and len([*own_cache.glob("scans/*")]) == 2


def test_a_resume_needs_no_cache(local, tiny, tmp_path, examined, own_cache):
    stop_before(2, run := [*text_run(tiny, tmp_path), "trainer.save_every=1"])
    assert examined == [0, 1, 2]
    shutil.rmtree(own_cache)
    rlvlm.train(run)
    assert examined == [0, 1, 2]


def test_check_is_the_same_in_parallel_and_remembered(
    run, scan, tmp_path, examined, own_cache, monkeypatch, capsys
):
    def check():
        examined.clear()
        facts = rlvlm.check([*run, "reward.functions=[format]"])
        files = ("rows.jsonl", "bad_rows_train.jsonl")
        return facts, capsys.readouterr(), [(tmp_path / "run" / f).read_bytes() for f in files]

    serial, has_room = check(), Examiners._has_room
    assert check() == serial and examined == [MISSING]
    assert LONG in bad(scan(seconds=0)) and examined == [MISSING]  # Training gains from it too.
    shutil.rmtree(own_cache)
    capsys.readouterr()
    monkeypatch.setattr(examiners, "TRIAL_S", 0)
    monkeypatch.setattr(examiners, "WORTH_S", 1e-9)
    run += ["data.workers=1"]
    helpers = []

    def once_loaded(self):
        self._loading.result()
        helpers.extend(process._keeper for process in self._pool._processes)
        return has_room(self)

    monkeypatch.setattr(Examiners, "_has_room", once_loaded)
    assert check() == serial and not {2, LONG, MISSING, NOT_A_ROW} & {*examined}
    assert helpers and not any(map(psutil.pid_exists, helpers))


def test_a_resume_does_not_tokenise_a_row_that_it_knows_is_bad(run, tmp_path, monkeypatch):
    with opened(run, tmp_path) as inputs:
        inputs.scan(math.inf)
        monkeypatch.setattr(PromptEncoder, "encode", lambda _, row: encoded.append(row.index))
        encoded = []
        inputs.data["data.train"].recheck(inputs.encoder, [0, LONG])
    assert encoded == [0]


STOPPED = """
import sys, time
import rlvlm
from rlvlm.trainer.inputs import examiners

def wait(self):
    self._loading.result()
    print("helped", flush=True)
    time.sleep(100)

examiners.TRIAL_S, examiners.WORTH_S, examiners.Examiners._has_room = 0, 1e-9, wait
try:
    rlvlm.check(sys.argv[1:])
except KeyboardInterrupt:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [extra(signal.SIGINT), extra(signal.SIGKILL)])
def test_the_processes_end_with_a_script_that_has_no_main_guard(run, tmp_path, how):
    (script := tmp_path / "script.py").write_text(STOPPED)
    with subprocess.Popen(
        [sys.executable, script, *run, "data.workers=1"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        start_new_session=True,
    ) as driver:
        assert b"helped\n" in driver.stdout
        family = psutil.Process(driver.pid).children(recursive=True)
        (os.killpg if how == signal.SIGINT else os.kill)(driver.pid, how)
        _, errors = driver.communicate(timeout=30)
    _, alive = psutil.wait_procs(family, 10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert how == signal.SIGKILL or (driver.returncode, errors) == (0, b"")
