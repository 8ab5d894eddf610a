# @package _global_
# SmolVLM-256M learns MiniWoB++'s click-collapsible from screenshots: open a section, then click Submit.
# Set model.path to the model/ of recipe=browser_sft. Runs on two CPU cores, and needs rlvlm[browser].
defaults:
  - cpu
  - _self_

model:
  freeze_vision: true  # It is faster, and these plain pages need no more.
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
  reuse_processes: true  # Each keeps its browser.
  concurrency: 8
reward:
  functions: []
algorithm:
  kl_coef: 0
rollout:
  max_tokens: 10
actor:
  lr: 1e-5
trainer:
  steps: 10
  prompts_per_step: 4
  val_every: 1000
