"""The image's files, without a Docker engine. e2e/test_cluster.py starts Ray by the entrypoint."""

import json
import re
import shutil
import subprocess
import sys
import tomllib

import kubernetes_validate
import pytest
import yaml

from rlvlm.trainer.cli import COMMANDS
from tests.conftest import ROOT
from tests.processes import bare_python, copy_source, environment, shell

DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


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


def test_slurm_asks_for_all_memory_and_gives_ray_the_head_as_another_node_sees_it(tmp_path):
    programs = {
        "scontrol": "printf 'first\\nsecond\\n'",
        "srun": 'while [ "${1#--}" != "$1" ]; do export NODE=${1#*=}; shift; done; exec "$@"',
        "getent": '[ "$NODE" = "$2" ] && echo 127.0.1.1 || echo "10.77.0.1 STREAM $2"',
        "ray": 'echo "$NODE: $*"',
        "python3": '[ "$1" = -c ] || echo "$RAY_ADDRESS: $*"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)
    own, script = environment(SLURM_JOB_NODELIST="both"), ROOT / "scripts/slurm.sbatch"
    own["PATH"] = f"{tmp_path}:{own['PATH']}"
    said = shell("bash", script, "recipe=gsm8k", env=own).stdout
    assert re.search("^first: .* --head --node-ip-address=10.77.0.1 ", said, re.M)
    assert re.search("^second: .* --address=10.77.0.1:6379$", said, re.M)
    assert "10.77.0.1:6379: -m rlvlm train recipe=gsm8k" in said
    assert "\n#SBATCH --mem=0\n" in script.read_text()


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


@pytest.mark.slow
def test_the_install_step_works_from_what_the_dockerfile_copies(tmp_path):
    """The dependencies are this environment's, as vLLM's are the base image's."""
    copied = [
        name for line in re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.M) for name in line.split()
    ]
    source, packages = copy_source(copied, tmp_path / "source"), bare_python(tmp_path / "venv")
    shell(
        source / "docker/install.sh", tmp_path / "venv/bin/python", "--no-deps", env=environment()
    )
    for name in (
        "configs/recipe/quickstart.yaml",
        "trainer/logs/report/page.js",
        "workers/data/engine.py",
    ):
        assert (packages / "rlvlm" / name).is_file()
