#!/usr/bin/env bash
# An example, with rlvlm installed in the active environment on a shared file system:
#   sbatch scripts/slurm.sbatch recipe=geometry3k_qwen3_vl_8b trainer.output_dir=/shared/runs/geometry3k
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=24:00:00
# The time limit gets a signal of its own, since scancel sends SIGTERM.
#SBATCH --signal=B:USR1@900 --requeue
# A requeued job has the same log file, which Slurm would otherwise empty.
#SBATCH --open-mode=append
# All of each node's memory, which --exclusive alone doesn't give.
#SBATCH --mem=0
# The nodes' own limits, not the login node's: RDMA needs to lock much memory.
#SBATCH --propagate=NONE
set -euo pipefail

on() {
  srun --overlap --whole --nodes=1 --ntasks=1 --nodelist="$1" "${@:2}"
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
RAY_AUTH_TOKEN=$(python3 -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# Replicas compile at once into one folder, which is safer on each node's disk than on NFS.
export VLLM_CACHE_ROOT=${VLLM_CACHE_ROOT:-/tmp/vllm-$UID}
# Ray's sockets would lie under TMPDIR, and a socket's path has at most 107 bytes.
scratch=${TMPDIR:-}
if ((${#scratch} > 30)); then export RAY_TMPDIR=${RAY_TMPDIR:-/tmp/ray-$UID}; fi
# Another node looks the first one up, since on Ubuntu a machine's own name is 127.0.1.1.
head=$(on "${nodes[-1]}" getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
address=$head:${RAY_PORT:-6379}

start() {
  on "$1" ray start --block --disable-usage-stats "${@:2}" &
}

await_nodes() {
  for _ in {1..120}; do
    python3 -c "import ray; ray.init('$address'); assert len(ray.nodes()) >= $1" 2>/dev/null && return
    sleep 5
  done
  echo "Fewer than $1 Ray nodes came up." >&2
  return 1
}

start "${nodes[0]}" --head --node-ip-address="$head" --port="${address##*:}" \
  --include-dashboard=false
await_nodes 1
for node in "${nodes[@]:1}"; do start "$node" --address="$address"; done
await_nodes "${#nodes[@]}"

# The driver runs here, on the first node. On SIGTERM it saves and exits.
RAY_ADDRESS=$address python3 -m rlvlm train "$@" &
driver=$!
out_of_time=false cancelled=false status=0
trap 'out_of_time=true; kill -TERM "$driver" 2>/dev/null || true' USR1
trap 'cancelled=true; kill -TERM "$driver" 2>/dev/null || true' TERM
# A signal ends `wait` early, while the driver is still saving.
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
wait "$driver" || status=$?

if $out_of_time && ! $cancelled && ((status != 0)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
