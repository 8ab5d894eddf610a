defaults:
  - schema
  - _self_
  - algorithm: grpo
  - rollout: auto
  - actor: fsdp
  - recipe: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# A run writes only to trainer.output_dir.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${rlvlm_scratch:}
  help:
    app_name: rlvlm
