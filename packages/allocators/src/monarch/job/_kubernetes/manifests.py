"""The objects that a job creates, and what their status means. No I/O.

Threading: pure functions.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from monarch.job._worker_job import WORKER_MODULE, python_command

Object = dict[str, Any]

POD_INDEX = "apps.kubernetes.io/pod-index"
JOB_LABEL = "monarch.pytorch.org/job-id"
_HOPELESS = {"CrashLoopBackOff", "ErrImageNeverPull", "InvalidImageName", "RunContainerError"}


@dataclass(frozen=True)
class ImageSpec:
    """A container image with Monarch installed, and each pod's resources (`{"cpu": 4}`)."""

    image: str
    resources: Mapping[str, str | int | float] | None = None

    def pod_template(self) -> Object:
        amounts = {key: str(amount) for key, amount in (self.resources or {}).items()}
        container = {
            "name": "worker",
            "image": self.image,
            "resources": {"requests": amounts, "limits": amounts},
            # A container's own /dev/shm has 64 MiB, too little for NCCL or a DataLoader.
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        }
        volume = {"name": "shm", "emptyDir": {"medium": "Memory"}}
        return {"spec": {"containers": [container], "volumes": [volume]}}


def worker_labels(mesh: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": "monarch-worker", "monarch.pytorch.org/mesh-name": mesh}


def secret(name: str, job_id: str, value: str) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": {JOB_LABEL: job_id}},
        "immutable": True,
        "stringData": {"secret": value},
    }


def stateful_set(name: str, mesh: Object, job_id: str, secret_name: str) -> Object:
    """Return the StatefulSet of one mesh. Its first container is the worker."""
    selector = {**worker_labels(mesh["name"]), JOB_LABEL: job_id}
    template = copy.deepcopy(mesh["template"])
    metadata = template.setdefault("metadata", {})
    metadata["labels"] = {**metadata.get("labels", {}), **mesh["labels"], **selector}
    metadata["annotations"] = {**metadata.get("annotations", {}), **mesh["annotations"]}
    worker, port = template["spec"]["containers"][0], mesh["port"]
    if not worker.get("command") and not worker.get("args"):
        command = python_command(mesh["python_exe"], "-m", WORKER_MODULE, "serve", str(port))
        # Kubernetes would expand $(NAME) in a command.
        worker["command"] = [word.replace("$", "$$") for word in command]
    ours: list[Object] = [
        {"name": "MONARCH_PORT", "value": str(port)},
        {
            "name": "MONARCH_SECRET",
            "valueFrom": {"secretKeyRef": {"name": secret_name, "key": "secret"}},
        },
    ]
    taken = {variable["name"] for variable in ours}
    worker["env"] = ours + [v for v in worker.get("env", []) if v["name"] not in taken]
    worker.setdefault("readinessProbe", {"tcpSocket": {"port": port}, "periodSeconds": 2})
    worker.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {
            "name": name,
            "labels": {**mesh["labels"], **selector},
            "annotations": mesh["annotations"],
        },
        "spec": {
            "replicas": mesh["replicas"],
            "serviceName": name,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "template": template,
        },
    }


def rank_of(pod: Object, label: str) -> int:
    name = pod["metadata"]["name"]
    value = pod["metadata"].get("labels", {}).get(label)
    if value is None and label == POD_INDEX:
        value = name.rpartition("-")[2]  # Kubernetes sets the label from 1.28 on.
    if value is None or not value.isdigit():
        raise RuntimeError(
            f"Pod {name} has no rank: its label {label!r} must be a whole number. "
            "Label the pod, or pass another pod_rank_label or label_selector."
        )
    return int(value)


def port_of(pod: Object, default: int) -> int:
    for container in pod["spec"]["containers"]:
        for variable in container.get("env", []):
            if variable["name"] == "MONARCH_PORT" and variable.get("value", "").isdigit():
                return int(variable["value"])
    return default


def obstacle(pod: Object) -> str | None:
    """Return why `pod` is not ready, if it is not. Raise if waiting will not help."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    conditions = status.get("conditions", [])
    if status.get("podIP") and any(
        c["type"] == "Ready" and c["status"] == "True" for c in conditions
    ):
        return None
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        waiting = container.get("state", {}).get("waiting")
        if waiting is None:
            continue
        reason = f"pod {name}: {waiting.get('reason')} {waiting.get('message', '')}".strip()
        if waiting.get("reason") in _HOPELESS:
            output = container.get("lastState", {}).get("terminated", {}).get("message", "")
            raise RuntimeError(f"A worker cannot start: {reason}\n{output}".strip())
        return reason
    for condition in conditions:
        if condition["status"] != "True" and condition.get("message"):
            return f"pod {name}: {condition.get('reason')} {condition['message']}"
    return f"pod {name}: {status.get('phase', 'Pending')}"
