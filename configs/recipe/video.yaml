# @package _global_
# SmolVLM2-256M learns to name the first or last colour of a circle in a clip.
# Runs on two CPU cores.
defaults:
  - override /rollout: transformers  # vLLM takes no video for this model.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  freeze_vision: true
  processor:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: drawn:clips@train
  val: drawn:clips@val
  shuffle: false
  video: {min_frames: 2, max_frames: 2}
rollout:
  n: 8
  max_tokens: 6
actor:
  lr: 1e-5
  lr_schedule: linear
  gradient_checkpointing: false
trainer:
  steps: 10
  prompts_per_step: 4
  val_every: 1000
