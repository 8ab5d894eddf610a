"""The Megatron engine. `families` and `weight_map` import nothing from megatron-core."""
