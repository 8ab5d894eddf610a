engine: vllm
