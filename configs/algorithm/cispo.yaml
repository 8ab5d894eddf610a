# CISPO (MiniMax 2025), with the importance weight capped at 1 + clip_high = 5.
advantage: grpo
loss: cispo
aggregation: token_mean
clip_high: 4.0
kl_coef: 0.0
