#!/usr/bin/env bash
# Installs rlvlm and its extras for the given Python, which already has vLLM.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=$(command -v "$1")
shift
# vLLM is named so that the versions of its own dependencies stay in step with ours.
uv pip install --python "$python" --break-system-packages --no-cache --compile-bytecode \
  -c scripts/constraints.txt "$@" '.[vllm,megatron,tensorboard,wandb,mlflow]'
cd /
"$python" -m rlvlm --help >/dev/null
"$python" -c "from rlvlm.workers.runtime.hardware import can_compile
assert can_compile(), 'Triton needs a C compiler, and the headers of this Python.'"
