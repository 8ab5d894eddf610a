# DeepSeekMath (Shao et al. 2024), with the mean over tokens that verl and TRL now use.
advantage: grpo
loss: clip
aggregation: token_mean
kl_coef: 0.04
