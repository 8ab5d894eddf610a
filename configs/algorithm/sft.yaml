# Supervised training: the mean cross-entropy of the data's own answers.
supervised: true
advantage: none
loss: likelihood
aggregation: token_mean
kl_coef: 0.0
rollout_correction: none
