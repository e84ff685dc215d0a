"""Reach the Kubernetes API with the official client, in plain dicts.

Threading: an `Api` may be shared between threads.
"""

import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_TIMEOUT = 60


@dataclass(frozen=True)
class KubeConfig:
    """A kubeconfig file, for a script outside the cluster.

    With `port_forward`, pods are reached through the API server; without it, at their own IPs.
    """

    path: str
    context: str | None = None
    port_forward: bool = True

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], context: str | None = None, port_forward: bool = True
    ) -> "KubeConfig":
        return cls(os.path.abspath(os.path.expanduser(path)), context, port_forward)


KubeConfig.__module__ = "monarch.job.kubernetes"  # The name under which jobs save it.


class ApiError(RuntimeError):
    """The API server refused a request (`status`) or could not be reached (0)."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def import_kubernetes(module: str = "") -> Any:
    try:
        return importlib.import_module(f"kubernetes{module}")
    except ImportError as error:
        raise ImportError(
            "KubernetesJob needs the official client: install monarch-mesh-allocators[kubernetes]."
        ) from error


def default_config() -> KubeConfig | None:
    """Return `None` inside a pod, whose service account is used; else what kubectl would use."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return None
    return KubeConfig(os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config"))


class Api:
    """The requests that a job makes in one namespace."""

    def __init__(self, config: KubeConfig | None, namespace: str) -> None:
        kubernetes = import_kubernetes()
        settings = kubernetes.client.Configuration()
        try:
            if config is None:
                kubernetes.config.load_incluster_config(client_configuration=settings)
            else:
                kubernetes.config.load_kube_config(config.path, config.context, settings)
        except kubernetes.config.ConfigException as error:
            source = config.path if config else "this pod's service account"
            raise RuntimeError(
                f"Cannot read the Kubernetes configuration in {source}: {error} "
                "Pass kubeconfig=KubeConfig.from_path(...)."
            ) from error
        self._client = kubernetes.client.ApiClient(settings)
        self.core = kubernetes.client.CoreV1Api(self._client)
        self.apps = kubernetes.client.AppsV1Api(self._client)
        self.namespace = namespace

    def close(self) -> None:
        self._client.rest_client.pool_manager.clear()

    def call(self, method: Any, **arguments: Any) -> dict[str, Any]:
        return dict(json.loads(self.text(method, **arguments)))

    def text(self, method: Any, **arguments: Any) -> str:
        with self._explained():
            response = method(
                namespace=self.namespace,
                _preload_content=False,
                _request_timeout=_TIMEOUT,
                **arguments,
            )
            body = str(response.data.decode(errors="replace"))
        if response.status >= 400:
            raise _refusal(response.status, body)
        return body

    def delete(self, method: Any, name: str) -> None:
        try:
            self.text(method, name=name)
        except ApiError as error:
            if error.status != 404:
                raise

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except import_kubernetes().client.ApiException as error:
            raise _refusal(error.status or 0, error.body or error.reason) from None
        except importlib.import_module("urllib3").exceptions.HTTPError as error:
            host = self._client.configuration.host
            raise ApiError(f"Cannot reach the Kubernetes API at {host}: {error}") from None


def _refusal(status: int, body: str | bytes) -> ApiError:
    try:
        message = json.loads(body)["message"]
    except (ValueError, KeyError, TypeError):
        message = body
    return ApiError(f"Kubernetes refused the request ({status}): {message}", status)
