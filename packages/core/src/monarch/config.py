"""Settings for this process and the procs it spawns."""

from monarch._core.configure import (
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
    parametrize_config,
    parametrize_config_pointwise,
)

prefix_python_logs_with_actor = True
"""Whether the records that actors log in this process start with `[actor=NAME]`."""

__all__ = [
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
    "parametrize_config",
    "parametrize_config_pointwise",
    "prefix_python_logs_with_actor",
]
