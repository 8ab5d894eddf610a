engine: fsdp
