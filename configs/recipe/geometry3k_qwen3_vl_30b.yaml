# @package _global_
# Qwen3-VL-30B-A3B on Geometry3K, with FSDP. For 32 GPUs of 80 GB. Not yet run.
defaults:
  - geometry3k_qwen3_vl_8b
  - _self_
model:
  path: Qwen/Qwen3-VL-30B-A3B-Instruct
cluster:
  placement: split
rollout:
  workers: 4
  tensor_parallel: 2
actor:
  workers: 16
reference:
  workers: 8
trainer:
  max_staleness: ${where_possible:2}  # 0 if an override rules it out, as colocating does.
plan: {nodes: 4, gpus: 8, gpu_gib: 79}
