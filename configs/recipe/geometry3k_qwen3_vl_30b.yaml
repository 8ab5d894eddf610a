# @package _global_
# Qwen3-VL-30B-A3B on Geometry3K, with FSDP. For 32 GPUs of 80 GB. Not yet run.
#
# The model has 31 B weights: 62 GB in bf16.
#   Rollout, 8 GPUs:    62 GB / 2 = 31 GB each, which leaves about 41 GB for the KV cache.
#   Actor, 16 GPUs:     16 bytes a weight (fp32 weight, gradient, two moments) / 16 = 31 GB each.
#   Reference, 8 GPUs:  62 GB / 8 = 8 GB each.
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
