# @package _global_
# Qwen3-VL-8B on ChartQA, shown small, with `zoom` to see its parts at their full resolution.
# For 8 GPUs of 80 GB. Not yet run.
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  processor: {min_pixels: 65536, max_pixels: 147456}
data:
  train: HuggingFaceM4/ChartQA@train
  val: HuggingFaceM4/ChartQA@val
  columns: {answer: label}
  max_prompt_tokens: 1024
  prompt_template: >-
    {{ content }} Zoom in on anything that is too small to read, then put the final answer in
    \boxed{}.
reward:
  kwargs:
    accuracy: {tolerance: 0.05}  # ChartQA's relaxed accuracy
env:
  tools: [zoom]
  max_turns: 4
  max_tokens: 4096
  max_images: 8
rollout:
  n: 8
  max_tokens: 1024
actor:
  micro_batch_tokens: 16384
trainer:
  epochs: 1
  prompts_per_step: 128
plan: {nodes: 1, gpus: 8, gpu_gib: 79}
