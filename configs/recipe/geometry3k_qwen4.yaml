# @package _global_
# Qwen3.8-Flash-Next, a Qwen4 model, on Geometry3K. For 128 GPUs of 80 GB. Not yet run.
# It trains 126B weights. The n-gram table's 51B stay frozen.
defaults:
  - geometry3k_qwen3_5_9b
  - _self_
model:
  path: Qwen/Qwen3.8-Flash-Next
rollout:
  tensor_parallel: 8
actor:
  micro_batch_tokens: 8192
  replay_routing: true
plan: {nodes: 16, gpus: 8, gpu_gib: 79}
