# @package _global_
# Qwen2.5-VL-7B on Geometry3K. For 8 GPUs of 80 GB. Not yet run.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  processor: {min_pixels: 200704, max_pixels: 1003520}
data:
  train: hiyouga/geometry3k@train
  val: hiyouga/geometry3k@validation
  max_prompt_tokens: 2048
  prompt_template: >-
    {{ content }} Reason inside <think> </think> tags, then put the final answer in \boxed{}.
reward:
  functions: [accuracy, format]
  weights: [0.9, 0.1]
rollout:
  n: 8
  max_tokens: 2048
actor:
  micro_batch_tokens: 16384
trainer:
  epochs: 10
  prompts_per_step: 128
plan: {nodes: 1, gpus: 8, gpu_gib: 79}
