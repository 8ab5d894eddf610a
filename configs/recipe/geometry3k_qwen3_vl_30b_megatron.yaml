# @package _global_
# Qwen3-VL-30B-A3B on Geometry3K, with Megatron. For 32 GPUs of 80 GB. Not yet run.
defaults:
  - geometry3k_qwen3_vl_30b
  - override /actor: megatron
actor:
  tensor_parallel: 2
  expert_parallel: 8
