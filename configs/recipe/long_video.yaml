# @package _global_
# Qwen3-VL-8B on your own questions about long videos, of up to 64,000 tokens: set data.train.
# For 8 GPUs of 80 GB. Not yet run.
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  processor:  # A token is 2,048 pixels of a video. A picture's own limit is max_pixels.
    size: {shortest_edge: 4096, longest_edge: 122880000}
    max_pixels: 1048576
data:
  max_prompt_tokens: 64000
  video: {fps: 2, max_frames: 256}
  prompt_template: >-
    {{ content }} Reason step by step, then put the final answer in \boxed{}.
rollout:
  n: 8
  max_tokens: 1024
actor:
  context_parallel: 4
  micro_batch_tokens: 18048  # So that 4 ranks hold a whole group, and its video runs once.
trainer:
  epochs: 1
  prompts_per_step: 16
plan: {nodes: 1, gpus: 8, gpu_gib: 79}
