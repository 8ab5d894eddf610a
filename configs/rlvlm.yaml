defaults:
  - schema
  - _self_
  - algorithm: grpo
  - rollout: auto
  - actor: fsdp
  - recipe: null

hydra:
  help:
    app_name: rlvlm
