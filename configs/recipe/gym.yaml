# @package _global_
# SmolVLM-256M learns to walk to the gift in Gymnasium's FrozenLake, from its frames alone.
# Runs on two CPU cores, and needs rlvlm[gym].
defaults:
  - cpu
  - _self_

model:
  processor:  # One 128 px tile, of 4 tokens.
    size: {longest_edge: 128}
    max_image_size: {longest_edge: 128}
    image_seq_len: 4
data:
  val: drawn:seeds@val
  max_prompt_tokens: 512
env:
  factory: gym:FrozenLake-v1
  # It starts on any S, so no fixed list of moves does well. The gift pays 1, and all else 0.
  kwargs: {desc: [SSS, SGS, SSS], is_slippery: false}
  actions: [left, down, right, up]
  max_turns: 2
  keep_images: 1
reward:
  functions: []
algorithm:
  kl_coef: 0
  entropy_coef: 0.05  # Or it settles on one move before it can tell the frames apart.
rollout:
  max_tokens: 2
  stop: [Left, Down, Right, Up, left, down, right, up]
  top_k: 6  # So that the entropy bonus spreads over the moves, and not over all words.
# The tower does the learning. The features that it starts with are nearly the same for all frames.
actor:
  lr: 2e-6
  vision_lr: 3e-5
  warmup_steps: 4
  betas: [0.9, 0.95]
trainer:
  steps: 60
  prompts_per_step: 16  # With 8, some seeds take twice the steps before they use the frames.
  val_every: 1000
  save_every: 100
  max_mismatch: 0.3  # A step has about 100 tokens, and in bf16 their mean has reached 0.17.
