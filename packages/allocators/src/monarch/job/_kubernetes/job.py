"""A job whose hosts are pods: a StatefulSet for each mesh and one Secret, with no operator.

Threading: as `JobTrait`.
"""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from monarch.job._batch import refuse_batch
from monarch.job._kubernetes import forwarding, manifests
from monarch.job._kubernetes.client import (
    Api,
    ApiError,
    KubeConfig,
    default_config,
    import_kubernetes,
)
from monarch.job._kubernetes.manifests import ImageSpec, Object
from monarch.job._waiting import say
from monarch.job._worker_job import Pending, WorkerJob, check_port, tcp_address
from monarch.transport import Credentials

_SETBACK = 300.0  # How long a wait puts up with a failing image pull or API server.


class KubernetesJob(WorkerJob):
    """Pods in `namespace`, which get `timeout` seconds to become ready.

    Inside a pod the job uses its service account; elsewhere `kubeconfig`, by default kubectl's.
    """

    _unsaved = (*WorkerJob._unsaved, "_setback_since")

    _setback_since: float | None = None

    def __init__(
        self,
        namespace: str = "default",
        timeout: float | None = None,
        kubeconfig: KubeConfig | str | None = None,
        attach_to: str | None = None,
    ) -> None:
        super().__init__()
        if attach_to is not None:
            raise NotImplementedError(
                "KubernetesJob needs no gateway, so attach_to is not supported. From outside the "
                "cluster, pass kubeconfig=KubeConfig.from_path(...)."
            )
        if not isinstance(kubeconfig, KubeConfig | None):
            kubeconfig = KubeConfig.from_path(kubeconfig)
        self._namespace = namespace
        self._kubeconfig = kubeconfig
        self._specs: dict[str, Object] = {}
        self.start_timeout = timeout

    def add_mesh(
        self,
        name: str,
        num_replicas: int,
        label_selector: str | None = None,
        pod_rank_label: str = manifests.POD_INDEX,
        image_spec: ImageSpec | str | None = None,
        port: int = 26600,
        pod_template: Any = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        *,
        python_exe: str = "python",
        ca: Literal["trust_all_connections"] | None = None,
    ) -> None:
        """Add a mesh of pods made from `image_spec` or `pod_template`.

        With neither, the job attaches to running pods that match `label_selector`. Pass `ca`
        if their workers were started with it.
        """
        if ca not in (None, "trust_all_connections"):
            raise ValueError(f"ca must be None or 'trust_all_connections', not {ca!r}.")
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9]{0,62}", name):
            raise ValueError(
                f"Mesh name {name!r} is invalid: it must be lowercase alphanumeric, start with a "
                "letter and have at most 63 characters."
            )
        if image_spec is not None and pod_template is not None:
            raise ValueError("Give image_spec or pod_template, not both.")
        template = None
        if image_spec is not None:
            image = ImageSpec(image_spec) if isinstance(image_spec, str) else image_spec
            template = image.pod_template()
        elif pod_template is not None:
            template = (
                import_kubernetes().client.ApiClient().sanitize_for_serialization(pod_template)
            )
            if not isinstance(template, dict) or not template.get("spec", {}).get("containers"):
                raise ValueError("pod_template needs spec.containers; the first is the worker.")
        if template is not None and (label_selector or pod_rank_label != manifests.POD_INDEX):
            raise ValueError(
                "label_selector and pod_rank_label find existing pods. "
                "Leave them out when giving image_spec or pod_template."
            )
        spec = {
            "name": name,
            "replicas": num_replicas,
            "selector": label_selector,
            "rank_label": pod_rank_label,
            "template": template,
            "port": check_port(port),
            "labels": dict(labels or {}),
            "annotations": dict(annotations or {}),
            "python_exe": python_exe,
            "ca": ca,
        }
        self._add(name, num_replicas)
        self._specs[name] = spec

    def _settings(self) -> object:
        return self._namespace, self._kubeconfig, self._specs

    def _describe(self) -> str:
        return f"the pods of {', '.join(self._specs)} in namespace {self._namespace}"

    def _credentials(self, mesh: str) -> Credentials:
        spec = self._specs[mesh]
        trust_all = spec["ca"] is not None
        if spec["template"] is None:
            return Credentials(trust_all=trust_all)  # Not ours: the user's default secret.
        return Credentials(secret=self.secret.encode(), trust_all=trust_all)

    def _owned(self) -> dict[str, Object]:
        """Return the meshes that this job creates, by the name of their StatefulSet."""
        return {
            f"{name[:32]}-{index}-{str(self._apply_id)[:8]}": spec
            for index, (name, spec) in enumerate(self._specs.items())
            if spec["template"] is not None
        }

    def _secret_name(self) -> str:
        return f"monarch-{self._apply_id}"

    def _config(self) -> KubeConfig | None:
        return self._kubeconfig or default_config()

    @contextlib.contextmanager
    def _api(self) -> Iterator[Api]:
        with contextlib.closing(Api(self._config(), self._namespace)) as api:
            yield api

    def _create(self, client_script: str | None) -> None:
        refuse_batch(self, client_script)
        if not self._owned():
            return
        job_id, secret_name = str(self._apply_id), self._secret_name()
        with self._api() as api:
            try:
                body = manifests.secret(secret_name, job_id, self.secret)
                api.call(api.core.create_namespaced_secret, body=body)
                for name, spec in self._owned().items():
                    body = manifests.stateful_set(name, spec, job_id, secret_name)
                    api.call(api.apps.create_namespaced_stateful_set, body=body)
            except BaseException:
                try:
                    self._delete(api)
                except ApiError as error:
                    say(
                        f"could not remove objects labelled {manifests.JOB_LABEL}={job_id}: {error}"
                    )
                raise

    def _pods(self, api: Api, spec: Object) -> dict[int, Object]:
        labels = manifests.worker_labels(spec["name"])
        if spec["template"] is not None:
            labels[manifests.JOB_LABEL] = str(self._apply_id)
        selector = spec["selector"] or ",".join(f"{key}={value}" for key, value in labels.items())
        pods: dict[int, Object] = {}
        for pod in api.call(api.core.list_namespaced_pod, label_selector=selector)["items"]:
            ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
            if ended or pod["metadata"].get("deletionTimestamp"):
                continue
            rank = manifests.rank_of(pod, spec["rank_label"])
            if pods.setdefault(rank, pod) is not pod:
                raise RuntimeError(
                    f"Pods {pods[rank]['metadata']['name']} and {pod['metadata']['name']} both "
                    f"have rank {rank}. Pass a narrower label_selector than {selector!r}."
                )
        return pods

    def _existing(self, api: Api) -> set[str]:
        if not self._owned():
            return set()
        selector = f"{manifests.JOB_LABEL}={self._apply_id}"
        found = api.call(api.apps.list_namespaced_stateful_set, label_selector=selector)
        return {item["metadata"]["name"] for item in found["items"]}

    def _warning(self, api: Api, mesh: str) -> str:
        """Return why the mesh's StatefulSet has not made its pods, such as a quota."""
        for name, spec in self._owned().items():
            if spec["name"] == mesh:
                with contextlib.suppress(ApiError):  # Reading events is optional.
                    about = f"involvedObject.name={name},type=Warning"
                    events = api.call(api.core.list_namespaced_event, field_selector=about)["items"]
                    if events:
                        return str(events[-1].get("message"))
        return "no such pod"

    def _locate(self) -> dict[str, list[str]] | Pending:
        try:
            with self._api() as api:
                found = self._survey(api)
            setback = isinstance(found, Pending) and "ImagePull" in found.reason
        except ApiError as error:
            if 400 <= error.status < 500 and error.status != 429:
                raise
            found, setback = Pending(str(error)), True
        if isinstance(found, Pending) and setback:
            self._setback_since = self._setback_since or time.monotonic()
            if time.monotonic() - self._setback_since > _SETBACK:
                raise RuntimeError(f"Gave up on {self._describe()}: {found.reason}")
        else:
            self._setback_since = None
        return found

    def _survey(self, api: Api) -> dict[str, list[str]] | Pending:
        if gone := sorted(self._owned().keys() - self._existing(api)):
            raise RuntimeError(f"The job is no longer active: StatefulSet {gone[0]} was deleted.")
        workers = {}
        for name, spec in self._specs.items():
            pods, ranks = self._pods(api, spec), range(spec["replicas"])
            obstacles = {
                rank: manifests.obstacle(pods[rank]) if rank in pods else "" for rank in ranks
            }
            if missing := [rank for rank in ranks if obstacles[rank] is not None]:
                reason = obstacles[missing[0]] or self._warning(api, name)
                listed = ", ".join(map(str, missing[:16])) + (", ..." if missing[16:] else "")
                return Pending(f"Missing ranks [{listed}] of mesh {name}: {reason}")
            workers[name] = [self._address(pods[rank], spec["port"]) for rank in ranks]
        return workers

    def _address(self, pod: Object, default_port: int) -> str:
        port = manifests.port_of(pod, default_port)
        address = tcp_address(pod["status"]["podIP"], port)
        config = self._config()
        if config is None or not config.port_forward:
            return address
        local = forwarding.local_port(config, self._namespace, pod["metadata"]["name"], port)
        return f"{address}@{tcp_address('127.0.0.1', local)}"

    def _alive(self) -> bool:
        with self._api() as api:
            return bool(self._existing(api))

    def _complete(self) -> bool:
        with self._api() as api:
            return self._existing(api) == self._owned().keys()

    def _killable(self) -> bool:
        return bool(self._owned())

    def _kill(self) -> None:
        if not self._killable():
            raise NotImplementedError(
                "This KubernetesJob only attaches to pods that it did not create, so it cannot "
                "kill them. Delete them with kubectl."
            )
        with self._api() as api:
            self._delete(api)

    def _delete(self, api: Api) -> None:
        for name in self._owned():
            api.delete(api.apps.delete_namespaced_stateful_set, name)
            forwarding.close(self._namespace, name)
        api.delete(api.core.delete_namespaced_secret, self._secret_name())
