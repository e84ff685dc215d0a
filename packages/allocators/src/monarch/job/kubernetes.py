"""Hosts that are pods of a Kubernetes cluster."""

from monarch.job._kubernetes.client import KubeConfig
from monarch.job._kubernetes.job import KubernetesJob
from monarch.job._kubernetes.manifests import ImageSpec

__all__ = ["ImageSpec", "KubeConfig", "KubernetesJob"]
