"""The `monarch` command, and servers of hosts started through TorchX."""
