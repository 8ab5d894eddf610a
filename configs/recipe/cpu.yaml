# @package _global_
# SmolVLM-256M at a size that two CPU cores can train. Add your own data.train.
# The tower is trained, since the features that it starts with tell few real pictures apart.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:  # One 256 px tile, which has a quarter of the patches of the usual 512 px tile.
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
rollout:
  max_tokens: 32
actor:
  lr: 2e-6
  lr_schedule: linear
  gradient_checkpointing: false
trainer:
  prompts_per_step: 8
