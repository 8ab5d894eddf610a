# GSPO (Zheng et al. 2025).
advantage: grpo
loss: gspo
aggregation: sequence_mean
clip_low: 3e-4
clip_high: 4e-4
kl_coef: 0.0
