"""The image's files, without a Docker engine. e2e/test_cluster.py starts Ray by the entrypoint."""

import json
import re
import subprocess
import sys
import tomllib

import kubernetes_validate
import pytest
import yaml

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
    assert f"FROM vllm/vllm-openai:v{pin.partition('==')[2]}\n" in DOCKERFILE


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
        "workers/data.py",
    ):
        assert (packages / "rlvlm" / name).is_file()
