# @package _global_
# Qwen2.5-1.5B, a text model, on GSM8K. For 1 GPU of 80 GB. Not yet run.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main@train
  val: openai/gsm8k:main@test
  max_prompt_tokens: 512
  prompt_template: >-
    {{ content }} Reason step by step, then put the final answer in \boxed{}.
rollout:
  n: 8
  max_tokens: 1024
trainer:
  epochs: 2
  prompts_per_step: 128
plan: {nodes: 1, gpus: 1, gpu_gib: 79}
