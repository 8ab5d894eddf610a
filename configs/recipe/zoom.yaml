# @package _global_
# SmolVLM-256M learns where to look closer, to read a digit that is too small. Runs on two CPU cores.
defaults:
  - cpu
  - _self_

model:
  freeze_vision: true  # It is faster, and drawn pictures need no more.
data:
  train: drawn:labels@train
  val: drawn:labels@val
  max_prompt_tokens: 512
  shuffle: false  # The rows cycle through the colours, so each step of 4 sees every one.
env:
  factory: rlvlm.env.labels:Labels
  max_turns: 2
  max_tokens: 128
  max_images: 1
reward:
  functions: []
algorithm:
  kl_coef: 0
rollout:
  max_tokens: 4
actor:
  lr: 1e-5
trainer:
  steps: 20
  prompts_per_step: 4
  val_every: 1000
