# @package _global_
# SmolVLM-256M learns MiniWoB++'s click-collapsible from screenshots: open a section, then click Submit.
# Set model.path to the model/ of recipe=browser_sft. Runs on two CPU cores, and needs rlvlm[browser].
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
  factory: rlvlm.screens.miniwob:MiniWoB
  kwargs:
    task: click-collapsible
    coordinates: 9  # So that each is one digit, and one token.
    actions: [click]
  max_turns: 3
  keep_images: 1
  reuse_processes: true  # Each keeps its browser.
  concurrency: 8
reward:
  functions: []
algorithm:
  kl_coef: 0
rollout:
  max_tokens: 10
  val: {temperature: 1, n: 4}  # So that val/reward is the success of the policy that GRPO trains.
actor:
  lr: 1e-5
  vision_lr: 2e-5
  betas: [0.9, 0.95]
trainer:
  steps: 20
  prompts_per_step: 4
  val_every: 1000
  save_every: 100
