# @package _global_
# Qwen3-VL-8B on Geometry3K. For 8 GPUs of 80 GB. Not yet run.
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  processor: {min_pixels: 262144, max_pixels: 1048576}
data:
  train: hiyouga/geometry3k@train
  val: hiyouga/geometry3k@validation
  max_prompt_tokens: 2048
  prompt_template: >-
    {{ content }} Reason step by step, then put the final answer in \boxed{}.
rollout:
  n: 8
  max_tokens: 4096
actor:
  micro_batch_tokens: 16384
trainer:
  epochs: 10
  prompts_per_step: 128
plan: {nodes: 1, gpus: 8, gpu_gib: 79}
