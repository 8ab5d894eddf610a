# @package _global_
# SmolVLM-256M learns where to use the zoom tool. Set model.path to the model/ of recipe=zoom_tool_sft.
# Runs on two CPU cores.
defaults:
  - cpu
  - _self_

model:
  freeze_vision: true  # It is faster, and drawn pictures need no more.
data:
  train: drawn:digits@train
  val: drawn:digits@val
  max_prompt_tokens: 512
  shuffle: false  # The rows cycle through the colours, so each step of 4 sees every one.
env:
  tools: [zoom]
  max_turns: 2
  max_tokens: 160
  max_images: 1
algorithm:
  kl_coef: 0
rollout:
  n: 6
  max_tokens: 64
actor:
  lr: 2e-5
trainer:
  steps: 6
  prompts_per_step: 4
  val_every: 3
  best: val/reward
