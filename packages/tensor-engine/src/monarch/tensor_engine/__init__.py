"""Distributed tensors: PyTorch programs that run on every process of a mesh."""
