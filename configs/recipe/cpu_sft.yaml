# @package _global_
# Teaches SmolVLM-256M the answers of your own data.train, as the start for recipe=cpu.
# Runs on two CPU cores.
defaults:
  - cpu
  - _self_
  - override /algorithm: sft

# Most of the learning is the tower's. With a high lr for the language model, or no warm-up,
# the loss stays at chance for much of a short run.
actor:
  lr: 1e-5
  vision_lr: 3e-5
  warmup_steps: 10
  betas: [0.9, 0.95]
trainer:
  val_every: 100
