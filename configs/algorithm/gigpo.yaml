# GiGPO (Feng et al. 2025): a turn is also compared with its group's turns that saw the same.
advantage: grpo
loss: clip
aggregation: token_mean
kl_coef: 0.01
turn_coef: 1.0
