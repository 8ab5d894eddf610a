# RLOO (Ahmadian et al. 2024): a completion is one action, with a leave-one-out baseline.
advantage: rloo
loss: sequence_clip
aggregation: sequence_mean
kl_coef: 0.0
