# @package _global_
# SmolVLM-256M learns to count circles. Runs on two CPU cores.
defaults:
  - cpu
  - _self_

model:
  freeze_vision: true  # It is faster, and drawn pictures need no more.
data:
  train: drawn:circles@train
  val: drawn:circles@val
  max_prompt_tokens: 512
  shuffle: false  # The rows cycle through 1 to 5 circles, so each step of 5 sees every count.
rollout:
  max_tokens: 6
actor:
  lr: 1e-5
trainer:
  steps: 20
  prompts_per_step: 5
  val_every: 1000
