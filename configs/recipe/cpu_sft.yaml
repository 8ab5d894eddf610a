# @package _global_
# Teaches SmolVLM-256M the answers of your own data.train, as the start for recipe=cpu.
# Runs on two CPU cores.
defaults:
  - cpu
  - _self_
  - override /algorithm: sft

actor:
  lr: 3e-5
