"""Two Ray nodes, at 127.0.0.2 and 127.0.0.3, on a host that has only a loopback interface.

Ray asks cloud metadata addresses about the machine, so it must never have a route out.
"""

import json
import sys

from rigs.cluster import Rig, require_module

_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_HELD = """
import json, ray
ray.init(address="auto", log_to_driver=False)
groups = ray.util.placement_group_table().values()
print(json.dumps([group["name"] for group in groups if group["state"] != "REMOVED"]))
"""


class Ray(Rig):
    hosts = 1
    bridge = False

    def check(self):
        require_module("ray", "Ray")

    def start(self):
        self.env |= {
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ADDRESS": "127.0.0.2:6379",
        }
        self.run(*_RAY, "get-auth-token", "--generate")
        common = ["start", "--num-cpus=1", "--object-store-memory=100000000"]
        head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        self.run(*_RAY, *common, *head, "--node-ip-address=127.0.0.2")
        ports = ["--min-worker-port=20000", "--max-worker-port=20999"]
        self.run(*_RAY, *common, *ports, "--address=127.0.0.2:6379", "--node-ip-address=127.0.0.3")

    def held(self):
        return json.loads(self.run(sys.executable, "-c", _HELD).stdout.splitlines()[-1])
