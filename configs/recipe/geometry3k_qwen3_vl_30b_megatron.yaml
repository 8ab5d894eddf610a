# @package _global_
# Qwen3-VL-30B-A3B on Geometry3K, with Megatron. For 32 GPUs of 80 GB. Not yet run.
#
# Of the 31 B weights, 29 B are experts, split 8 ways; 1.5 B more are split 2 ways; the tower's
# 0.5 B are not split. A rank holds 3.6 + 0.8 + 0.5 = 4.9 B.
#   Rollout, 8 GPUs:    as with FSDP.
#   Actor, 16 GPUs:     6 bytes a held weight (bf16 weight, fp32 gradient) = 29 GB, and the
#                       optimizer's 12 bytes a weight / 16 = 23 GB: 52 GB each.
#   Reference, 8 GPUs:  2 bytes a held weight = 10 GB each.
defaults:
  - geometry3k_qwen3_vl_30b
  - override /actor: megatron
actor:
  tensor_parallel: 2
  expert_parallel: 8
