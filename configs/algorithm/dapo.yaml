# DAPO (Yu et al. 2025).
advantage: grpo
loss: clip
aggregation: token_mean
clip_high: 0.28
kl_coef: 0.0
dynamic_sampling_rounds: 10
overlong_share: 0.2
