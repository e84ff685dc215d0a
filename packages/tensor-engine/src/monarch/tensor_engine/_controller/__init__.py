"""Turn a PyTorch program into commands. The controller holds metadata and never a shard."""
