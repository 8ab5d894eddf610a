"""Commands in processes of their own, as a user would start them."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import psutil

from tests.conftest import ROOT

#: Ray refuses to declare GPUs that are hidden. These ids allow that, and name no real one.
MADE_UP_GPUS = {"CUDA_VISIBLE_DEVICES": "100,101,102,103"}


def environment(**extra):
    """A user's: none of the switches that this process's own Ray has set."""
    ours = ("RAY_", "VLLM_", "GLOO_", "NCCL_", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    path = f"{Path(sys.executable).parent}:{kept['PATH']}"
    return kept | {"RAY_ADDRESS": "local", "RAY_worker_niceness": "0", "PATH": path} | extra


def shell(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def copy_source(names, folder):
    folder.mkdir()
    for name in names:
        if (ROOT / name).is_dir():
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def bare_python(venv):
    """It has this environment's dependencies, but not its link to the checkout."""
    shell(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return packages


def traced(folder):
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    return ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-o", folder / "trace"]


def assert_only_loopback(folder):
    pattern = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    addresses = set(re.findall(pattern, (folder / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
