"""Servers of hosts on TorchX: what `commands`, `config` and `mesh_spec` are made of."""
