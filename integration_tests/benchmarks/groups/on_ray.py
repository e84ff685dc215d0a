"""The same work on Ray. The driver runs it only in a loopback-only network."""

import os
import time

import ray
from harness.model import PATIENCE


@ray.remote(num_cpus=0)
class Echo:
    def echo(self, value):
        return value

    def ends(self, tensor):
        return tensor[0].item(), tensor[-1].item(), len(tensor)

    def pid(self):
        return os.getpid()

    def hang(self):
        time.sleep(PATIENCE)


def spawn(count=1):
    if not ray.is_initialized():
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=400 << 20,
            _node_ip_address="127.0.0.2",
        )
    return [Echo.remote() for _ in range(count)]


get, kill = ray.get, ray.kill
