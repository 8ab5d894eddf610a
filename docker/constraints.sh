#!/usr/bin/env bash
# Prints the tested versions, without those that the base image decides: its CUDA libraries, which
# its torch and vLLM were built against, and whatever the files in its UV_OVERRIDE force.
set -euo pipefail
read -ra overrides <<<"${UV_OVERRIDE:-}"
tested=$(dirname "${BASH_SOURCE[0]}")/../scripts/constraints.txt

awk -v tested="$tested" '
  !match($1, /^[A-Za-z0-9][A-Za-z0-9._-]*/) { next }
  { name = tolower(substr($1, 1, RLENGTH)); gsub(/[._-]+/, "-", name) }
  FILENAME != tested { overridden[name] = 1; next }
  !(name in overridden) && name !~ /^(nvidia-|cuda-|triton$)/
' "${overrides[@]}" "$tested"
