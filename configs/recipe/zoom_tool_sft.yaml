# @package _global_
# SmolVLM-256M learns to call the zoom tool, from careless demonstrations. Runs on two CPU cores.
defaults:
  - cpu
  - _self_
  - override /algorithm: sft

model:
  freeze_vision: true  # It is faster, and drawn pictures need no more.
data:
  train: drawn:digits@traces
  max_prompt_tokens: 512
env:
  tools: [zoom]  # So that the prompts describe it, as they will in recipe=zoom_tool.
actor:
  lr: 2e-4
  warmup_steps: 3
  betas: [0.9, 0.95]  # Or the first steps' large gradients would slow all the later ones.
trainer:
  prompts_per_step: 4
  save_every: 100
