# SAPO (Gao et al. 2025). Its temperatures are algorithm.kwargs.tau_positive and tau_negative.
advantage: grpo
loss: sapo
aggregation: sequence_mean
kl_coef: 0.0
