# Dr. GRPO (Liu et al. 2025): no division by the group's std or a completion's length.
advantage: centered
loss: clip
aggregation: constant
kl_coef: 0.0
