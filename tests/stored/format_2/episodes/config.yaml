# The resolved settings of an rlvlm run.
model:
  path: base
  dtype: float32
  processor: {}
  freeze_vision: false
  trust_remote_code: false
  lora:
    rank: 0
    alpha: null
    targets: null
  chat_template: null
  revision: null
  base_revision: null
data:
  train:
  - easy.jsonl
  - hard.jsonl
  val: hard.jsonl
  columns:
    prompt: null
    images: null
    videos: null
    answer: null
  encoding: utf-8
  system_prompt: null
  prompt_template: null
  image_path: null
  media_dir: null
  allow_urls: false
  video:
    fps: 2.0
    min_frames: 4
    max_frames: 32
  limits:
    pixels: 64000000
    aspect_ratio: 200.0
    frames: 768
    video_pixels: 1000000000
    row_mb: 256.0
  max_prompt_tokens: 4096
  on_bad_row: error
  shuffle: true
  workers: null
  template_kwargs: {}
  prefill: null
  ignore: []
  weights:
  - 1.0
  - 2.0
  drop_solved_after: 1
reward:
  functions: []
  weights: []
  kwargs: {}
  conventions: []
  timeout_s: 30.0
  processes: null
  concurrency: 256
env:
  tools: []
  factory: game.py:Game
  max_turns: 2
  max_tokens: null
  max_images: 32
  timeout_s: 60.0
  concurrency: 1024
algorithm:
  advantage: grpo
  loss: clip
  kwargs: {}
  aggregation: token_mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl_coef: 0.0
  kl_estimator: k3
  entropy_coef: 0.0
  mini_batches: 1
  epochs: 1
  rollout_correction: token
  rollout_correction_max: 2.0
  dynamic_sampling_rounds: 0
  overlong_share: 0.0
  overlong_penalty: 1.0
  mask_truncated: false
  supervised: false
  distill_coef: 1.0
rollout:
  n: 2
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  max_tokens: 3
  ignore_eos: false
  min_p: 0.0
  stop: null
  engine: transformers
  workers: null
  tensor_parallel: 1
  gpu_memory_share: null
  engine_kwargs:
    max_num_seqs: 1
  bucket_mb: 256
  val:
    n: 1
    temperature: 1.0
    top_p: 1.0
    top_k: 0
    max_tokens: null
    ignore_eos: false
    min_p: 0.0
    stop: null
actor:
  engine: fsdp
  workers: null
  lr: 0.01
  vision_lr: null
  lr_schedule: constant
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  share_prefix: true
  micro_batch_tokens: 8192
  gradient_checkpointing: false
  compile: false
  shard_size: null
  tensor_parallel: 1
  pipeline_parallel: 1
  expert_parallel: 1
  context_parallel: 1
  replay_routing: false
reference:
  workers: null
teacher:
  path: null
  revision: null
  processor: {}
  workers: null
cluster:
  placement: colocated
  sync: auto
  timeout_s: 3600.0
  start_timeout_s: 300.0
  wait_s: 300.0
  max_restarts: 3
trainer:
  steps: 2
  epochs: null
  prompts_per_step: 3
  seed: 0
  output_dir: episodes
  save_every: 20
  keep_checkpoints: 1
  max_staleness: 0
  trackers: []
  profile_step: null
  val_every: 1
  best: val/reward
  max_mismatch: auto
  max_skipped_updates: 3
check:
  engines: true
  scan_s: 20.0
eval:
  part: null
  threshold: 1.0
plan:
  nodes: 1
  gpus: 8
  gpu_gib: 79.0
