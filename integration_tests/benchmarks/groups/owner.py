"""The actor whose memory the one-sided rows read."""

import torch

import monarch.rdma
from monarch.actor import Actor, endpoint


def make(nbytes, tensors, fill):
    if tensors is None:
        return torch.full([nbytes], fill, dtype=torch.uint8)
    return {f"layer{i}": make(nbytes // tensors, None, fill) for i in range(tensors)}


class Owner(Actor):
    def __init__(self, nbytes, tensors):
        self.data = make(nbytes, tensors, fill=7)

    @endpoint
    def handle(self):
        expose = monarch.rdma.share if isinstance(self.data, dict) else monarch.rdma.RDMABuffer
        self.exposed = expose(self.data)
        return self.exposed
