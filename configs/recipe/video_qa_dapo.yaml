# @package _global_
# Qwen3-VL-8B with DAPO on your own video questions: set data.train, and data.val if you have one.
# For 8 GPUs of 80 GB. Not yet run.
defaults:
  - override /algorithm: dapo
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  freeze_vision: true
  processor:  # For a video, these two "edges" bound the pixels of all its frames together.
    size: {shortest_edge: 4096, longest_edge: 6291456}
data:
  max_prompt_tokens: 8192
  video: {fps: 2, max_frames: 32}
  prompt_template: >-
    {{ content }} Reason step by step, then put the final answer in \boxed{}.
rollout:
  n: 8
  max_tokens: 2048
actor:
  warmup_steps: 10
  micro_batch_tokens: 16384
trainer:
  epochs: 1
  prompts_per_step: 64
plan: {nodes: 1, gpus: 8, gpu_gib: 79}
