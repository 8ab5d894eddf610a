"""The image's files, without a Docker engine. e2e/test_cluster.py starts Ray by the entrypoint."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml

from rlvlm.trainer.cli import COMMANDS
from tests.conftest import ROOT
from tests.processes import bare_python, copy_source, environment, shell

DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
#: It exits 1 even so, since the rest of the step would find nothing installed.
RESOLVING_UV = """#!/bin/sh
while [ "$1" != -c ]; do shift; done
{python} -m uv pip compile pyproject.toml --all-extras -c "$2" --python {python} \\
  --python-platform x86_64-manylinux_2_39
exit 1
"""


def test_the_dockerfile_and_every_shell_script_pass_their_linters():
    shell("hadolint", ROOT / "docker/Dockerfile", env=environment())
    files = [path for folder in ("scripts", "docker", ".ci") for path in (ROOT / folder).iterdir()]
    scripts = [p for p in files if p.is_file() and p.read_text().startswith("#!/usr/bin/env bash")]
    assert len(scripts) >= 9
    shell("shellcheck", *scripts)


def test_the_image_has_the_pinned_vllm():
    (pin,) = PROJECT["optional-dependencies"]["vllm"]
    assert f"ARG BASE=vllm/vllm-openai:v{pin.partition('==')[2]}\nFROM ${{BASE}}\n" in DOCKERFILE


def test_the_compose_file_is_valid_and_publishes_nothing(tmp_path):
    compose = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())
    (path := tmp_path / "compose.json").write_text(json.dumps(compose))
    shell(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "compose-spec", path)
    for service in compose["services"].values():
        assert "ports" not in service and ":?" in service["environment"]["RAY_AUTH_TOKEN"]


def test_the_ray_job_has_valid_pods_the_pinned_ray_and_a_token():
    cluster = yaml.safe_load((ROOT / "docker/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert f"ray[default]=={cluster['rayVersion']}" in PROJECT["dependencies"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
        (container,), volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
        assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
        assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in volumes
    assert cluster["headGroupSpec"]["rayStartParams"] == {"num-gpus": "0"}


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("--help", 0, "Recipes:"),
        ("train actor.lrr=1", 2, "Did you mean actor.lr?"),
        ("head", 2, "Set RAY_AUTH_TOKEN"),
        ("worker 127.0.0.1:1", 2, "Set RAY_AUTH_TOKEN"),
        ("worker :6379", 2, "usage: worker"),
        ("echo anything", 0, "anything"),
    ],
)
def test_the_entrypoint_runs_commands_and_starts_no_node_without_a_token(arguments, status, said):
    command = [ROOT / "docker/entrypoint.sh", *arguments.split()]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == status and said in done.stdout + done.stderr


@pytest.mark.parametrize("command", sorted({*COMMANDS, "plan"}))
def test_the_entrypoint_knows_each_command(command, tmp_path):
    (tmp_path / "python3").symlink_to(shutil.which("echo"))
    own = environment()
    own["PATH"] = f"{tmp_path}:{own['PATH']}"
    assert shell(ROOT / "docker/entrypoint.sh", command, env=own).stdout == f"-m rlvlm {command}\n"


def test_a_worker_joins_its_head_with_token_authentication(tmp_path):
    (ray := tmp_path / "ray").write_text('#!/bin/sh\necho "$RAY_AUTH_MODE $*"')
    ray.chmod(0o755)
    own = environment(RAY_AUTH_TOKEN="secret", RAY_AUTH_MODE="disabled")
    own["PATH"] = f"{tmp_path}:{own['PATH']}"
    said = shell(ROOT / "docker/entrypoint.sh", "worker", "head:1", "--num-gpus=2", env=own).stdout
    assert said == "token start --block --disable-usage-stats --address=head:1 --num-gpus=2\n"


def test_a_long_tmpdir_does_not_hold_rays_sockets(tmp_path):
    (ray := tmp_path / "ray").write_text('#!/bin/sh\necho "${RAY_TMPDIR:-$TMPDIR}"')
    ray.chmod(0o755)
    for scratch, used in [("/scratch", "/scratch"), ("/scratch/" + "x" * 60, "/tmp")]:
        own = environment(RAY_AUTH_TOKEN="secret", TMPDIR=scratch)
        own["PATH"] = f"{tmp_path}:{own['PATH']}"
        assert shell(ROOT / "docker/entrypoint.sh", "head", env=own).stdout == f"{used}\n"


def test_ray_job_stop_waits_for_the_checkpoint_where_the_entrypoint_is_bypassed():
    assert re.search(r"^ENV .*RAY_JOB_STOP_WAIT_TIME_S=900\b", DOCKERFILE, re.M)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The Dockerfile's install step, and a stand-in for vLLM's image.

    As there, the only Python is python3, and an override forces NCCL's version. The other packages
    are this environment's. The second override is of a package that the constraints pin.
    """
    root = tmp_path_factory.mktemp("image")
    lines = re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.M)
    copied = [name for line in lines for name in line.split() if "/" not in name]
    source = copy_source(copied, root / "source")
    bare_python(base := root / "base")
    interpreter = (base / "bin/python3").resolve()
    for link in base.glob("bin/python*"):
        link.unlink()
    (base / "bin/python3").symlink_to(interpreter)
    (root / "overrides.txt").write_text("nvidia-nccl-cu13==2.30.7\n# More:\nTyping_Extensions<4.16")
    own = environment(UV_OVERRIDE=str(root / "overrides.txt"), UV_LINK_MODE="copy")
    own |= {"UV_INDEX_STRATEGY": "unsafe-best-match", "PATH": f"{base}/bin:{own['PATH']}"}
    return SimpleNamespace(base=base, install=source / "docker/install.sh", environment=own)


@pytest.fixture(scope="module")
def installed(image):
    shell(image.install, "python3", "--no-deps", env=image.environment)
    return image.base


@pytest.mark.slow
def test_the_install_step_works_from_what_the_dockerfile_copies(installed):
    (package,) = installed.glob("lib/python*/site-packages/rlvlm")
    for name in (
        "configs/recipe/quickstart.yaml",
        "trainer/logs/report/page.js",
        "workers/data/engine.py",
    ):
        assert (package / name).is_file()


@pytest.mark.slow
def test_kuberays_submitter_finds_python(installed):
    """Its wait for the dashboard is such a command, in a loop that has no end."""
    health_check = 'python -c "import urllib.request, sys; print(sys.prefix)"'
    said = shell("/bin/bash", "-ce", "--", health_check, env={"PATH": f"{installed}/bin"})
    assert said.stdout == f"{installed}\n"


@pytest.mark.slow
def test_the_install_step_resolves_under_the_bases_overrides(image, tmp_path):
    """The step's uv gets the same constraints, but only resolves, and keeps its cache."""
    (uv := tmp_path / "uv").write_text(RESOLVING_UV.format(python=sys.executable))
    uv.chmod(0o755)
    own = image.environment | {"PATH": f"{tmp_path}:{image.environment['PATH']}"}
    done = subprocess.run([image.install, "python3"], env=own, capture_output=True, text=True)
    assert "\nnvidia-nccl-cu13==2.30.7\n" in done.stdout, done.stderr
    assert "\ntyping-extensions==4.15" in done.stdout
    tested = re.findall(r"^accelerate==.*\n", (ROOT / "scripts/constraints.txt").read_text(), re.M)
    assert tested[0] in done.stdout
