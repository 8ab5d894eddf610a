engine: megatron
