# @package _global_
# SmolVLM-256M learns to count circles. Runs on two CPU cores.
defaults:
  - cpu
  - _self_

data:
  train: drawn:circles@train
  val: drawn:circles@val
  max_prompt_tokens: 512
  shuffle: false  # The rows cycle through 1 to 5 circles, so each step of 5 sees every count.
rollout:
  max_tokens: 6
trainer:
  steps: 20
  val_every: 1000
