# @package _global_
# SmolVLM-256M learns how to write a click, as the start for recipe=browser. Runs on two CPU cores.
# `rlvlm demonstrate recipe=browser_sft` writes its data.train.
defaults:
  - browser
  - _self_
  - override /algorithm: sft

data:
  train: runs/browser_demonstrations.jsonl
  val: null
actor:
  lr: 1e-4
  warmup_steps: 2
trainer:
  steps: 8  # Few, so that its clicks are still unsure.
