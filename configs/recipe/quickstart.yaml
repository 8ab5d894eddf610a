# @package _global_
# SmolVLM-256M learns to count circles. Runs on two CPU cores.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  processor:  # One 256 px tile, which has a quarter of the patches of the usual 512 px tile.
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: drawn:circles@train
  val: drawn:circles@val
  max_prompt_tokens: 512
  shuffle: false  # The rows cycle through 1 to 5 circles, so each step of 5 sees every count.
rollout:
  n: 8
  max_tokens: 6
actor:
  lr: 1e-5
  lr_schedule: linear
  gradient_checkpointing: false
trainer:
  steps: 20
  prompts_per_step: 5
  val_every: 1000
