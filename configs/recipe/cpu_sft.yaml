# @package _global_
# Teaches SmolVLM-256M the answers of your own data.train, as the start for recipe=cpu.
# Runs on two CPU cores.
defaults:
  - cpu
  - _self_
  - override /algorithm: sft

# It is the tower that has to change. A quick language model, or a start at the full rate,
# keeps the loss at chance for much of so short a run.
actor:
  lr: 1e-5
  vision_lr: 3e-5
  warmup_steps: 10
  betas: [0.9, 0.95]
trainer:
  val_every: 100
