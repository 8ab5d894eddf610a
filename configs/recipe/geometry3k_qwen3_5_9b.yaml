# @package _global_
# Qwen3.5-9B on Geometry3K. For 8 GPUs of 80 GB. Not yet run.
# Its recurrent layers use flash-linear-attention if it is installed: see docs/sharing.md.
defaults:
  - geometry3k_qwen3_vl_8b
  - _self_
model:
  path: Qwen/Qwen3.5-9B
data:
  template_kwargs: {enable_thinking: false}  # Its thoughts would often pass rollout.max_tokens.
