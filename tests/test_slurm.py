"""The Slurm script, with stand-ins for Slurm's commands, for Ray and for the driver."""

import os
import re
import signal
import subprocess

import pytest

from tests.conftest import ROOT
from tests.hosts import until
from tests.processes import environment

SCRIPT = ROOT / "scripts/slurm.sbatch"
#: The signal that Slurm sends the script before the time limit.
TIME_LIMIT = signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", SCRIPT.read_text())[1]]
#: It ends, stopped or not, once the file `finish` holds its exit status.
DRIVER = """
[ "$1" = -c ] && exit
echo "$RAY_ADDRESS: $*"
trap 'touch saving' TERM
touch training
until [ -s finish ]; do sleep 0.02; done
exit "$(cat finish)"
"""
PROGRAMS = {
    "scontrol": '[ "$1" = show ] && printf "first\\nsecond\\n" || echo "scontrol $*"',
    "srun": 'while [ "${1#--}" != "$1" ]; do export NODE=${1#*=}; shift; done; exec "$@"',
    "getent": '[ "$NODE" = "$2" ] && echo 127.0.1.1 || echo "10.77.0.1 STREAM $2"',
    "ray": 'echo "$NODE: $*"; echo "sockets under ${RAY_TMPDIR:-$TMPDIR}"',
    "python3": DRIVER,
}


def run_job(folder, signals=(), status=0, **variables):
    """Gives the script's exit status and its log."""
    for name, text in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o755)
    own = environment(SLURM_JOB_NODELIST="both", SLURM_JOB_ID="7", **variables)
    own["PATH"] = f"{folder}:{own['PATH']}"
    command = ["bash", SCRIPT, "recipe=gsm8k"]
    with subprocess.Popen(command, cwd=folder, env=own, stdout=subprocess.PIPE, text=True) as job:
        try:
            until((folder / "training").exists)
            for sent in signals:
                os.kill(job.pid, sent)
                until((folder / "saving").exists)
                (folder / "saving").unlink()
                if sent == TIME_LIMIT:
                    assert job.poll() is None
        finally:
            (folder / "finish").write_text(str(status))
        log = job.communicate()[0]
    return job.returncode, log


def test_it_asks_for_all_memory_and_gives_ray_the_head_as_another_node_sees_it(tmp_path):
    status, log = run_job(tmp_path)
    assert re.search("^first: .* --head --node-ip-address=10.77.0.1 ", log, re.M)
    assert re.search("^second: .* --address=10.77.0.1:6379$", log, re.M)
    assert status == 0 and "10.77.0.1:6379: -m rlvlm train recipe=gsm8k" in log
    assert "\n#SBATCH --mem=0\n" in SCRIPT.read_text()


@pytest.mark.parametrize(
    ("signals", "status", "requeued"),
    [
        pytest.param([TIME_LIMIT], 143, True, id="time limit"),
        pytest.param([signal.SIGTERM], 143, False, id="scancel"),
        pytest.param([TIME_LIMIT, signal.SIGTERM], 143, False, id="scancel during the save"),
        pytest.param([TIME_LIMIT], 0, False, id="finished just in time"),
        pytest.param([], 1, False, id="error"),
    ],
)
def test_only_the_time_limit_requeues(tmp_path, signals, status, requeued):
    found, log = run_job(tmp_path, signals, status)
    assert ("scontrol requeue 7" in log, found) == (requeued, status)


def test_a_requeued_job_keeps_its_log():
    header = SCRIPT.read_text().partition("\nset ")[0]
    assert re.search("^#SBATCH .*--open-mode=append", header, re.M)


def test_a_long_tmpdir_does_not_hold_rays_sockets(tmp_path):
    _, log = run_job(tmp_path, TMPDIR="/scratch/" + "x" * 60)
    (folder,) = set(re.findall("^sockets under (.*)", log, re.M))
    assert len(folder) <= 30
