"""The parts of `KubernetesJob`."""
