#!/usr/bin/env bash
# Installs rlvlm and its extras for the given Python, which already has vLLM.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=$(command -v "$1")
shift
uv pip install --python "$python" --break-system-packages --no-cache --compile-bytecode \
  -c scripts/constraints.txt "$@" '.[megatron,tensorboard,wandb]'
cd /
"$python" -m rlvlm --help >/dev/null
