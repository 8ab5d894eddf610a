# On-policy distillation (Agarwal et al. 2024) by the reverse KL of the sampled tokens. Set teacher.path.
advantage: none
loss: clip
aggregation: token_mean
kl_coef: 0.0
