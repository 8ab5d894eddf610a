#!/usr/bin/env bash
# Installs rlvlm and its extras for the given Python, which already has vLLM.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=$(command -v "$1")
shift
constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT
docker/constraints.sh >"$constraints"
# vLLM is named so that the versions of its own dependencies stay in step with ours.
uv pip install --python "$python" --break-system-packages --no-cache --compile-bytecode \
  -c "$constraints" "$@" '.[vllm,recurrent,megatron,tensorboard,wandb,mlflow,gym,browser,mcp]'
# KubeRay's submitter runs `python`, and waits for ever without it. vLLM's image has only python3.
[[ -e ${python%/*}/python ]] || ln -s "${python##*/}" "${python%/*}/python"
cd /
"$python" -m rlvlm --help >/dev/null
"$python" -c "from rlvlm.workers.runtime.hardware import can_compile
assert can_compile(), 'Triton needs a C compiler, and the headers of this Python.'"
