"""The installed command, in processes of its own, with its own private Ray."""

import io
import os
import signal
import subprocess
import sys
import time
import uuid
import zipfile
from pathlib import Path

import psutil
import pytest
from datasets import Dataset

import rlvlm
from tests.conftest import ROOT, extra
from tests.processes import (
    assert_only_loopback,
    bare_python,
    copy_source,
    environment,
    shell,
    traced,
)
from tests.rows import mixed_rows, read_jsonl
from tests.runs import comparable, metrics, small_run, text_run

pytestmark = pytest.mark.slow

# As a sitecustomize, it holds back Ray's agents until Ray is up.
LATE_AGENTS = """
import pathlib, sys, time
if any(part.endswith(("dashboard/agent.py", "agent/main.py")) for part in sys.orig_argv):
    pathlib.Path(__file__).with_name("held").touch()
    for _ in range(1200):
        if pathlib.Path(__file__).with_name("up").exists():
            break
        time.sleep(0.1)
"""


@pytest.mark.extra
def test_mixed_parquet_trains_on_vllm_and_two_ranks_and_contacts_only_loopback(tiny, tmp_path):
    def stored(image):
        image.save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    rows = [
        row
        | {"images": [stored(image) for image in row.get("images", [])]}
        | {"videos": [[stored(frame) for frame in clip] for clip in row.get("videos", [])]}
        for row in mixed_rows("image video")
    ]
    Dataset.from_list(rows).to_parquet(tmp_path / "mixed.parquet")
    overrides = small_run(tiny("qwen3_vl"), tmp_path) + [f"data.train={tmp_path}/mixed.parquet"]
    overrides += ["rollout=auto", "actor.workers=2", "reference.workers=1"]
    (home := tmp_path / "home").mkdir()
    train = [sys.executable, "-m", "rlvlm", "train", *overrides, "trainer.prompts_per_step=4"]
    done = shell(*traced(tmp_path), *train, env=environment(HOME=str(home)), cwd=tmp_path)

    assert "1 image, 1 multi-image, 1 text, 1 video" in done.stdout
    assert "rollout: 1 × vllm, actor: 2 × fsdp, reference: 1 × fsdp" in done.stdout
    assert done.stderr == ""
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["mismatch/mean_abs"] < 1e-4 for line in lines] == [True, True]
    assert lines[1]["kl"] > 0
    assert_only_loopback(tmp_path)
    assert {path.name for path in home.iterdir()} <= {".cache"}


@pytest.mark.extra
def test_one_process_can_start_ray_twice_as_a_sweep_does():
    program = (
        "import os, ray; from rlvlm.workers.runtime.cluster import connected\n"
        "before = dict(os.environ)\n"
        "for _ in range(2):\n"
        "    with connected(): print(ray.get(ray.remote(lambda: 7).remote()))\n"
        "print([name for name in os.environ if name not in before])"
    )
    assert shell(sys.executable, "-c", program, env=environment()).stdout.split() == [
        "7",
        "7",
        "[]",
    ]


@pytest.mark.extra
def test_ray_lasts_until_its_last_user_leaves_and_no_later_call_starts_it():
    program = (
        "import ray; from rlvlm.workers.runtime.cluster import connected\n"
        "first, second = connected(), connected()\n"
        "first.__enter__(), second.__enter__(), first.__exit__(None, None, None)\n"
        "print(ray.is_initialized())\n"
        "second.__exit__(None, None, None)\n"
        "print(ray.is_initialized())\n"
        "ray.init = lambda: print('started')\n"
        "try: ray.get([])\n"
        "except ray.exceptions.RaySystemError: print('refused')"
    )
    done = shell(sys.executable, "-c", program, env=environment())
    assert done.stdout.split() == ["True", "False", "refused"]


@pytest.mark.extra
def test_ray_starts_however_late_its_agents_are_and_runtime_environments_work(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_AGENTS)
    program = (
        "import os, ray; from rlvlm.workers.runtime.cluster import connected\n"
        "with connected():\n"
        "    open('up', 'w').close()\n"
        "    task = ray.remote(runtime_env={'env_vars': {'OWN': '7'}})(lambda: os.getenv('OWN'))\n"
        "    print(ray.get(task.remote()))"
    )
    late = environment(PYTHONPATH=str(tmp_path))
    done = shell(sys.executable, "-c", program, env=late, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("7\n", "") and (tmp_path / "held").exists()


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """A folder with two environments, `wheel` and `git`, named for how they got rlvlm."""
    tmp_path = tmp_path_factory.mktemp("installs")
    names = "rlvlm trainer workers configs scripts examples pyproject.toml README.md LICENSE"
    source = copy_source(names.split(), tmp_path / "source")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        shell(*git, *arguments)
    uv = [sys.executable, "-m", "uv"]
    shell(*uv, "build", "--wheel", "--python", sys.executable, "-o", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"rlvlm"}

    files = {}
    for name, package in [("wheel", wheel), ("git", f"git+{source.as_uri()}")]:
        packages = bare_python(tmp_path / name)
        shell(*uv, "pip", "install", "--no-deps", "-p", tmp_path / name / "bin/python", package)
        installed = {path.name for path in packages.iterdir() if "-" not in path.name}
        assert installed == {"rlvlm", "dependencies.pth"}
        found = filter(Path.is_file, (packages / "rlvlm").rglob("*"))
        files[name] = {path.relative_to(packages): path.read_bytes() for path in found}
    assert files["wheel"] == files["git"]
    return tmp_path


@pytest.mark.parametrize(
    ("install", "stop"),
    [("wheel", signal.SIGINT), extra("git", signal.SIGTERM)],
)
def test_an_install_trains_like_the_checkout_on_loopback_and_a_signal_leaves_no_process(
    tiny, installs, local, tmp_path, install, stop
):
    """It runs beside a user's own modules. Either signal saves first."""
    overrides = [*small_run(tiny("qwen3_vl"), tmp_path), "algorithm.kl_coef=0"]
    expected = metrics(rlvlm.train([*overrides, f"trainer.output_dir={tmp_path}/checkout"]))
    (tmp_path / "configs").mkdir()
    for own in ("trainer.py", "workers.py", "configs/__init__.py"):
        (tmp_path / own).write_text("raise SystemExit('the wrong module was imported')")
    programs, mark = installs / install / "bin", uuid.uuid4().hex
    start = [programs / "rlvlm"] if install == "wheel" else [programs / "python", "-m", "rlvlm"]
    train = [*traced(tmp_path), *start, "train", *overrides, "trainer.steps=100000"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    run = subprocess.Popen(train, env=environment(MARK=mark), start_new_session=True, **options)
    try:
        assert any(line.startswith("Step 2/") for line in run.stdout), run.stderr.read()
        started = psutil.Process(run.pid).children(recursive=True)
        assert len(started) >= 6
        os.killpg(run.pid, stop)  # To every process, as a terminal and Slurm do.
        _, errors = run.communicate(timeout=120)
    finally:
        run.kill()
    found = metrics(tmp_path / "run")[:2]
    for ours, theirs in zip(comparable(found), comparable(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)  # Thread counts differ.
    assert_only_loopback(tmp_path)
    if stop == signal.SIGINT:
        assert (run.returncode, errors) == (130, "rlvlm: Interrupted.\n")
    else:
        assert (run.returncode, errors) == (143, "")
    last = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["step"]
    assert (tmp_path / f"run/checkpoints/step_{last:06d}/state.json").exists()

    def survivors():
        found = psutil.process_iter(["environ", "status"])
        ours = [p for p in found if p in started or (p.info["environ"] or {}).get("MARK") == mark]
        return [p for p in ours if p.info["status"] != psutil.STATUS_ZOMBIE]

    deadline = time.monotonic() + 30
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not survivors()


@pytest.mark.extra
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP], ids=["| tee", "a terminal"])
def test_a_run_saves_though_the_signal_has_also_ended_its_output(tiny, tmp_path, stop):
    reader, writer = os.pipe() if stop == signal.SIGINT else os.openpty()
    train = [sys.executable, "-m", "rlvlm", "train", *text_run(tiny, tmp_path)]
    train += ["trainer.steps=100000", "trainer.save_every=0"]
    options = {"stdout": writer, "stderr": writer, "cwd": ROOT, "start_new_session": True}
    run = subprocess.Popen(train, env=environment(), **options)
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as output:
            assert any(b"Step 2/" in line for line in output)
            run.send_signal(signal.SIGSTOP)  # So that it prints nothing between the two events.
        os.killpg(run.pid, stop)
        run.send_signal(signal.SIGCONT)
        status = run.wait(timeout=120)
    finally:
        run.kill()
    last = metrics(tmp_path / "run")[-1]["step"]
    assert (tmp_path / f"run/checkpoints/step_{last:06d}/state.json").exists()
    assert status == 128 + stop
