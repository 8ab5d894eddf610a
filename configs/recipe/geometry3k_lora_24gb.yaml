# @package _global_
# Qwen3-VL-2B with LoRA on Geometry3K. For 1 GPU of 24 GB. Not yet run.
model:
  path: Qwen/Qwen3-VL-2B-Instruct
  processor: {min_pixels: 65536, max_pixels: 524288}
  freeze_vision: true
  lora: {rank: 32}
data:
  train: hiyouga/geometry3k@train
  val: hiyouga/geometry3k@validation
  max_prompt_tokens: 1024
  prompt_template: >-
    {{ content }} Reason step by step, then put the final answer in \boxed{}.
rollout:
  n: 8
  max_tokens: 2048
actor:
  lr: 1e-5
  micro_batch_tokens: 6144
trainer:
  epochs: 2
  prompts_per_step: 16
  val_every: 50
plan: {nodes: 1, gpus: 1, gpu_gib: 22}
