strategy: fsdp
