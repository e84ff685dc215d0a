"""A job whose hosts are the bundles of a placement group in an existing Ray cluster.

Ray only places and supervises: a detached actor in each bundle runs a worker as its child, and
no Monarch message passes through Ray.

Threading: as `JobTrait`.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from monarch.job._batch import refuse_batch
from monarch.job._worker_job import WORKER_MODULE, Pending, WorkerJob, check_port, tail, tcp_address
from monarch.job._worker_main import ANSWER, PROTOCOL

_NAMESPACE = "monarch"
_STRATEGIES = ("STRICT_SPREAD", "SPREAD", "PACK", "STRICT_PACK")


class Keeper:
    """The Ray actor that holds one bundle. Its worker exits when it does."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[str] | None = None
        self._address = self._log = ""

    def serve(self, secret: str, port: int, cwd: str) -> str:
        """Start the worker unless that was done before, and return its address."""
        if self._worker is None:
            self._start(secret, port, cwd)
        if not self._address or not self.running():
            raise RuntimeError(f"The worker has exited. {tail(self._log)}")
        return self._address

    def running(self) -> bool:
        return self._worker is None or self._worker.poll() is None

    def _start(self, secret: str, port: int, cwd: str) -> None:
        host = _import_ray().util.get_node_ip_address()
        env = dict(os.environ)
        env.pop("OMP_NUM_THREADS", None)  # Ray's own setting, which would pass for the user's.
        log, self._log = tempfile.mkstemp(prefix="monarch-worker-", suffix=".log")
        self._worker = worker = subprocess.Popen(
            [sys.executable, "-m", WORKER_MODULE, "tied"],
            cwd=cwd if os.path.isdir(cwd) else None,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # Out of reach of Ray's SIGKILL, so that it can clean up.
        )
        os.close(log)
        request = {"protocol": PROTOCOL, "secret": secret, "address": tcp_address(host, port)}
        print(json.dumps(request), file=worker.stdin, flush=True)
        for line in worker.stdout or ():
            if line.startswith(ANSWER):
                self._address = json.loads(line.removeprefix(ANSWER))["address"]
                return


class RayJob(WorkerJob):
    """`meshes` maps each name to a number of hosts, each with the given Ray resources.

    `address` is the cluster's, by default `$RAY_ADDRESS` or the one on this machine; a connection
    that the script made with `ray.init` is used as it is. `strategy` is the placement group's:
    the default puts each host on its own node.
    """

    _unsaved = (*WorkerJob._unsaved, "_created")

    # A dead actor cannot be found by name; only its creator's handle still says why it died.
    _created: tuple[Any, ...] = ()

    def __init__(
        self,
        meshes: Mapping[str, int] | None = None,
        address: str | None = None,
        *,
        cpus_per_host: float = 1,
        gpus_per_host: float = 0,
        resources: Mapping[str, float] | None = None,
        strategy: str = "STRICT_SPREAD",
        runtime_env: Mapping[str, Any] | None = None,
        monarch_port: int = 0,
        timeout: float | None = None,
    ) -> None:
        super().__init__(meshes)
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, not {strategy!r}.")
        bundle = {"CPU": cpus_per_host, "GPU": gpus_per_host, **(resources or {})}
        self._bundle = {key: amount for key, amount in bundle.items() if amount}
        if not self._bundle or min(self._bundle.values()) < 0:
            raise ValueError(f"Each host needs a positive amount of some resource, not {bundle}.")
        self._address = address
        self._strategy = strategy
        self._runtime_env = dict(runtime_env or {})
        self._port = check_port(monarch_port, lowest=0)
        self._cwd = os.getcwd()
        self.start_timeout = timeout

    def add_mesh(self, name: str, num_hosts: int) -> None:
        self._add(name, num_hosts)

    def _settings(self) -> object:
        return self._address, self._bundle, self._strategy, self._runtime_env, self._port

    def _describe(self) -> str:
        return f"Ray placement group {self._name()}"

    def _name(self) -> str:
        return f"monarch-{self._apply_id}"

    def _ray(self) -> Any:
        ray = _import_ray()
        if not ray.is_initialized():
            try:
                ray.init(address=self._address or "auto", namespace=_NAMESPACE, log_to_driver=False)
            except ConnectionError as error:
                raise RuntimeError(
                    f"Cannot reach a Ray cluster at {self._address or 'auto'}: {error} "
                    "RayJob joins an existing cluster; start one with `ray start --head`."
                ) from error
        return ray

    def _group(self) -> dict[str, Any] | None:
        """Return Ray's record of the placement group; names alone are seen per namespace."""
        for group in self._ray().util.placement_group_table().values():
            if group["name"] == self._name() and group["state"] != "REMOVED":
                return dict(group)
        return None

    def _keepers(self) -> list[Any]:
        """Return each host's actor, or `None` for one that has died."""
        ray, keepers = self._ray(), []
        for index in range(sum(self._meshes.values())):
            try:
                keepers.append(ray.get_actor(f"{self._name()}-{index}", namespace=_NAMESPACE))
            except ValueError:
                keepers.append(None)
        return keepers

    def _create(self, client_script: str | None) -> None:
        refuse_batch(self, client_script)
        ray = self._ray()
        placed_in = importlib.import_module(
            "ray.util.scheduling_strategies"
        ).PlacementGroupSchedulingStrategy
        hosts, custom = sum(self._meshes.values()), dict(self._bundle)
        options = {
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
            "resources": custom,
            "runtime_env": self._runtime_env or None,
            "namespace": _NAMESPACE,
            "lifetime": "detached",
        }
        try:
            group = ray.util.placement_group(
                [self._bundle] * hosts, self._strategy, name=self._name(), lifetime="detached"
            )
            keeper = ray.remote(Keeper)
            self._created = tuple(
                keeper.options(
                    name=f"{self._name()}-{index}",
                    scheduling_strategy=placed_in(group, index),
                    **options,
                ).remote()
                for index in range(hosts)
            )
        except BaseException:
            self._kill()
            raise

    def _locate(self) -> dict[str, list[str]] | Pending:
        ray, group = self._ray(), self._group()
        if group is None:
            raise RuntimeError(f"{self._describe()} is no longer active.")
        if group["state"] != "CREATED":
            free = {key: ray.available_resources().get(key, 0) for key in self._bundle}
            return Pending(
                f"{group['state']} ({group['stats']['scheduling_state']}): it needs "
                f"{len(group['bundles'])} x {self._bundle} placed by {self._strategy}, "
                f"and {free} is free on {sum(node['Alive'] for node in ray.nodes())} nodes"
            )
        keepers = self._created or self._keepers()
        if lost := [index for index, keeper in enumerate(keepers) if keeper is None]:
            raise RuntimeError(
                f"{self._describe()} has lost connection to hosts {lost}: their Ray actors died."
            )
        calls = [keeper.serve.remote(self.secret, self._port, self._cwd) for keeper in keepers]
        try:
            return self._share_out(ray.get(calls, timeout=10))
        except ray.exceptions.GetTimeoutError:
            return Pending("placed; Ray is starting an actor on each host")
        except ray.exceptions.RayError as error:
            raise RuntimeError(f"A host of {self._describe()} failed: {error}") from None

    def _alive(self) -> bool:
        return self._group() is not None

    def _complete(self) -> bool:
        ray, group, keepers = self._ray(), self._group(), self._keepers()
        if group is None or any(keeper is None for keeper in keepers):
            return False
        if group["state"] != "CREATED":
            return True
        try:
            return all(ray.get([keeper.running.remote() for keeper in keepers], timeout=10))
        except ray.exceptions.GetTimeoutError:
            return True  # Still starting.
        except ray.exceptions.RayError:
            return False

    def _kill(self) -> None:
        ray = self._ray()
        for keeper in self._keepers():
            if keeper is not None:
                ray.kill(keeper)
        if group := self._group():
            module = importlib.import_module("ray.util.placement_group")
            identifier = ray.PlacementGroupID.from_hex(group["placement_group_id"])
            ray.util.remove_placement_group(module.PlacementGroup(identifier))


def _import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ImportError as error:
        raise ImportError(
            "RayJob needs Ray: install monarch-mesh-allocators[ray], with the cluster's version."
        ) from error
