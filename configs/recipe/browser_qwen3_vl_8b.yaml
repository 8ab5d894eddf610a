# @package _global_
# Qwen3-VL-8B on MiniWoB++ tasks of several steps, from 1280 × 720 screenshots. Needs rlvlm[browser].
# For 8 GPUs of 80 GB. Not yet run.
model:
  path: Qwen/Qwen3-VL-8B-Instruct
  processor: {min_pixels: 65536, max_pixels: 1003520}  # A screenshot is about 900 tokens.
data:
  val: drawn:seeds@val
  max_prompt_tokens: 1280
  system_prompt: >-
    You use a web page with a mouse and a keyboard. In each turn, say in a sentence what you will
    do, and then write "Action:" and one action.
env:
  factory: rlvlm.screens.miniwob:MiniWoB
  kwargs:
    task:
      - book-flight
      - choose-date
      - click-checkboxes-large
      - click-collapsible-2
      - click-tab-2-hard
      - email-inbox
      - login-user-popup
      - search-engine
      - social-media-some
      - use-autocomplete
    screen: [1280, 720]
    coordinates: 1000  # As Qwen3-VL writes points.
  max_turns: 50
  keep_images: 5
  max_tokens: 12288  # 50 turns, and 5 screenshots.
  reuse_processes: true  # Each keeps its browser.
  concurrency: 128
reward:
  functions: []
rollout:
  n: 8
  max_tokens: 128
actor:
  micro_batch_tokens: 16384
trainer:
  steps: 200
  prompts_per_step: 16
plan: {nodes: 1, gpus: 8, gpu_gib: 79, observation_tokens: 900}
