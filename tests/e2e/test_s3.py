"""`trainer.storage` and data on a real S3 server: SeaweedFS's `weed`, which conda-forge has."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
from pyarrow import fs

from rlvlm.addresses import locate
from rlvlm.trainer.storage.remote import RemoteFolder
from tests.processes import assert_only_loopback, environment, shell, traced
from tests.rows import mixed_rows, read_jsonl, write_jsonl
from tests.runs import comparable, metrics, small_run
from tests.trainer.test_examples import curriculum_run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.extra,
    pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed."),
]
PARTS = ("master", "volume", "filer", "s3")
KEYS = {"AWS_ACCESS_KEY_ID": "AKIAABCDEFGH12345678", "AWS_SECRET_ACCESS_KEY": "s3cr3t/0f+the4test"}
#: As a sitecustomize, it kills the driver when it has sent half of a checkpoint's largest file.
KILLS_MID_UPLOAD = """
import os, sys
if "train" in sys.orig_argv:
    from rlvlm.trainer.storage import remote
    put = remote.RemoteFolder._put

    class Half:
        def __init__(self, file):
            self.pieces = [file.read(os.fstat(file.fileno()).st_size // 2)]
        def read(self, size):
            return self.pieces.pop() if self.pieces else os.kill(os.getpid(), 9)

    def dying(folder, name, source):
        is_it = name.startswith("checkpoints/step_000005/") and name.endswith(".distcp")
        put(folder, name, Half(source) if is_it else source)

    remote.RemoteFolder._put = dying
"""
#: A callback that lets each upload finish, or fail, before the next step.
PAUSE = "import time\ndef pause(session, metrics):\n    time.sleep(3)\n"


class Server:
    def __init__(self, folder):
        self.folder, self.ports = folder, {}
        names = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in names]
        for name, listener in zip(names, listeners, strict=True):
            with listener:
                self.ports[name] = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.ports['s3.port']}"
        folder.mkdir()

    def start(self):
        flags = [f"-{name}={port}" for name, port in self.ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        flags += ["-s3", "-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=64"]
        with (self.folder / "log").open("a") as log:
            command = ["weed", "server", f"-dir={self.folder}", *flags]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        until(self._takes_files)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _takes_files(self):
        try:
            RemoteFolder("s3://bucket").write("ready", b"yes")  # This server makes the bucket.
        except OSError:
            return False
        return True


def until(condition, limit_s=240):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path / "server")
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": server.url}).items():
        monkeypatch.setenv(name, value)
    try:
        server.start()
        yield server
    finally:
        server.kill()


def train(*overrides):
    return [sys.executable, "-m", "rlvlm", "train", *overrides]


def copied(source, destination):
    destination.mkdir()
    fs.copy_files(source, str(destination), source_filesystem=locate("s3://bucket")[0])
    return destination


def assert_same_run(found, expected):
    assert comparable(metrics(found)) == comparable(metrics(expected))
    for name in ("model/model.safetensors", "rollouts/step_000001.jsonl"):
        assert (found / name).read_bytes() == (expected / name).read_bytes()


def test_a_curriculum_killed_mid_upload_resumes_on_an_empty_disk(tiny, tmp_path, server):
    run = curriculum_run(tiny, tmp_path)
    shell(*train(*run, f"trainer.output_dir={tmp_path}/unbroken"), env=environment())
    for level in range(3):
        RemoteFolder("s3://bucket/data").upload(
            tmp_path / f"level{level}.jsonl", f"level{level}.jsonl"
        )
        (tmp_path / f"level{level}.jsonl").unlink()
    (tmp_path / "pause.py").write_text(PAUSE)
    callbacks = next(text for text in run if "callbacks" in text)[:-1]
    run += [f"{callbacks},{tmp_path}/pause.py:pause]", "trainer.storage=s3://bucket/run"]
    run += [f"data.train=[{','.join(f's3://bucket/data/level{n}.jsonl' for n in range(3))}]"]
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(KILLS_MID_UPLOAD)
    killed = psutil.Popen(train(*run), env=environment(PYTHONPATH=str(tmp_path / "site")))
    its_processes = set()
    until(lambda: its_processes.update(killed.children(True)) or killed.poll() is not None)
    assert killed.returncode == -signal.SIGKILL
    for left in psutil.wait_procs(its_processes, timeout=20)[1]:
        left.kill()
    stored = RemoteFolder("s3://bucket/run").sizes()
    assert (
        "checkpoints/step_000005/state.json" not in stored
        and "rollouts/step_000005.jsonl" in stored
    )
    shutil.rmtree(tmp_path / "run")

    done = shell(*traced(tmp_path), *train(*run), env=environment())
    assert "Resuming after step 4" in done.stdout
    assert_only_loopback(tmp_path)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert_same_run(bucket := copied("bucket/run", tmp_path / "copy"), tmp_path / "unbroken")
    assert sorted(path.parent.name[-1] for path in bucket.glob("checkpoints/*/state.json")) == [
        "5",
        "6",
    ]
    for path in filter(lambda path: path.is_file(), (tmp_path / "run").rglob("*")):
        assert not any(key.encode() in path.read_bytes() for key in KEYS.values()), path


def test_training_goes_on_while_the_server_is_down_for_a_minute(tiny, tmp_path, server):
    (tmp_path / "pause.py").write_text(PAUSE)
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "algorithm.kl_coef=0", "trainer.steps=22"]
    run += ["trainer.save_every=2", f"trainer.callbacks=[{tmp_path}/pause.py:pause]"]
    lines, bucket = tmp_path / "run/metrics.jsonl", RemoteFolder("s3://bucket/run")
    with (tmp_path / "said").open("w") as log:
        command = train(*run, "trainer.storage=s3://bucket/run")
        process = subprocess.Popen(command, env=environment(), stdout=log, stderr=log)
    try:
        until(lambda: "checkpoints/step_000002/state.json" in bucket.sizes())
        server.kill()
        before = len(read_jsonl(lines))
        time.sleep(60)
        assert len(read_jsonl(lines)) > before + 5
        server.start()
        assert process.wait(300) == 0, (tmp_path / "said").read_text()
    finally:
        process.kill()
    print(said := (tmp_path / "said").read_text())
    assert "will be tried again" in said and "Uploads work again" in said
    assert re.search(
        r"^(Step|After step|Before step|Starting).*: [a-z ]+ 0:0\d:\d\d", said, re.MULTILINE
    )
    here, there = tmp_path / "run", copied("bucket/run", tmp_path / "copy")
    for path in here.rglob("*"):
        if path.is_file() and path.name not in (".lock", ".uploaded.json"):
            assert path.read_bytes() == (there / path.relative_to(here)).read_bytes(), path


def test_images_beside_the_data_are_read_and_a_wrong_key_is_named(tiny, tmp_path, server):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "algorithm.kl_coef=0"]
    (folder := tmp_path / "set").mkdir()
    write_jsonl(folder / "rows.jsonl", mixed_rows("image video"))
    for path in folder.iterdir():
        RemoteFolder("s3://bucket/my set").upload(path, path.name)
    shell(*train(*run, f"data.train={folder}/rows.jsonl"), env=environment())
    run += ["data.train='s3://bucket/my set/*.jsonl'", f"trainer.output_dir={tmp_path}/remote"]
    shell(*traced(tmp_path), *train(*run), env=environment())
    assert_only_loopback(tmp_path)
    assert_same_run(tmp_path / "remote", tmp_path / "run")

    run += ["trainer.storage=s3://bucket/run", f"trainer.output_dir={tmp_path}/refused"]
    no_keys = {name: value for name, value in environment().items() if name not in KEYS}
    for variables in (environment(AWS_SECRET_ACCESS_KEY="wrong"), no_keys):
        command = [*map(str, traced(tmp_path)), *train(*run)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 2 and "S3 takes AWS_ACCESS_KEY_ID" in done.stderr, done.stderr
        assert_only_loopback(tmp_path)
