"""Hold this process's settings.

A value comes from `monarch.configure`, else from the environment (`MONARCH_<KEY>`, then
`HYPERACTOR_<KEY>`), else from its default. A new proc adopts its spawner's values.

Threading: `get` is one dict lookup, for any thread. Writers check every value before they
store any, and a key is never absent in between.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from monarch._core import durations

_defaults: dict[str, Any] = {}
_base: dict[str, Any] = {}  # Defaults, overlaid with the environment.
_overrides: dict[str, Any] = {}  # As users read them back.
_values: dict[str, Any] = {}  # As the runtime reads them.
_durations: set[str] = set()
_choices: dict[str, tuple[str, ...]] = {}

get: Callable[[str], Any] = _values.__getitem__
"""The value of a setting. Durations are float seconds."""


def declare(key: str, default: Any, choices: tuple[str, ...] = ()) -> None:
    """Add a setting, typed like its default. A default such as "10s" makes it a duration."""
    if key in _defaults:
        return
    if isinstance(default, str) and default[:1].isdigit():
        _durations.add(key)
    if choices:
        _choices[key] = choices
    _defaults[key] = default
    _base[key] = _from_environment(key)
    if key in _overrides:  # Configured before its package was imported.
        _values[key] = _plain(key, _overrides[key])
    else:
        _values.setdefault(key, _base[key])  # An adopted value stands.


def _from_environment(key: str) -> Any:
    default = _defaults[key]
    for name in (f"MONARCH_{key.upper()}", f"HYPERACTOR_{key.upper()}"):
        if text := os.environ.get(name):
            try:
                if isinstance(default, bool):
                    return _plain(key, _BOOLEANS.get(text.lower(), text))
                return _plain(
                    key, type(default)(text) if isinstance(default, int | float) else text
                )
            except (TypeError, ValueError) as error:
                warnings.warn(f"Ignoring {name}={text}: {error}", stacklevel=2)
    return _plain(key, default)


_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def _plain(key: str, value: Any) -> Any:
    """Check `value`, and return it as the runtime reads it."""
    default = _defaults[key]
    problem = f"invalid value {value!r} for configuration key {key!r}"
    if key in _durations:
        if hasattr(value, "total_seconds") and value.total_seconds() >= 0:
            return value.total_seconds()
        if not isinstance(value, str):
            raise TypeError(f'{problem}: expected a duration such as "30s"')
        try:
            return durations.parse(value)
        except ValueError as error:
            raise TypeError(f"{problem}: {error}") from None
    if key == "default_transport":
        value = getattr(value, "name", value)  # A ChannelTransport.
    if isinstance(default, float) and type(value) is int:
        value = float(value)
    if default is not None and type(value) is not type(default):
        raise TypeError(f"{problem}: expected {type(default).__name__}")
    if key in _choices and value not in _choices[key]:
        raise TypeError(f"{problem}: expected one of {_choices[key]}")
    if type(default) is int and value < min(default, 1):
        raise TypeError(f"{problem}: expected at least {min(default, 1)}")
    return value


def _shown(key: str, value: Any) -> Any:
    if key == "default_transport":
        from monarch._core.host.channels import ChannelTransport

        return ChannelTransport.__members__.get(value, value)
    return durations.render(value) if key in _durations else value


def is_declared(key: str) -> bool:
    return key in _defaults


def override(changes: Mapping[str, Any]) -> None:
    """Apply all of `changes`, or none. An undeclared key is only kept for reading back."""
    plain = {key: _plain(key, value) for key, value in changes.items() if key in _defaults}
    _values.update(plain)
    for key, value in changes.items():
        _overrides[key] = _shown(key, plain[key]) if key in _durations else value


def replace_overrides(new: Mapping[str, Any]) -> None:
    override(new)
    for key in _overrides.keys() - new.keys():
        _overrides.pop(key, None)
        if key in _base:
            _values[key] = _base[key]


def overrides() -> dict[str, Any]:
    return dict(_overrides)


def everything() -> dict[str, Any]:
    """Every setting, as users read it."""
    return {key: _shown(key, _values[key]) for key in list(_defaults)} | _overrides


def snapshot() -> dict[str, Any]:
    """Every setting as `get` gives it: plain data, for a new process to `adopt`."""
    return dict(_values)


def adopt(values: Mapping[str, Any]) -> None:
    _values.update(values)
    for key in values.keys() & _defaults.keys():
        _base[key] = _plain(key, _defaults[key])
        if values[key] == _base[key]:
            _overrides.pop(key, None)
        else:
            _overrides[key] = _shown(key, values[key])


declare("cleanup_timeout", "3s")
declare("stop_actor_timeout", "10s")
declare("message_delivery_timeout", "30s")
declare("host_spawn_ready_timeout", "30s")
declare("host_timeout", "10s")
declare("deadlock_timeout", "5s")
declare("codec_max_frame_length", 10 << 30)
declare("max_pending_bytes", 256 << 20)
declare("max_procs_per_host", 1024)
declare("cast_fanout", 8)
declare("default_transport", "Unix")
declare("proc_start_method", "fork", choices=("fork", "exec"))
declare("enable_log_forwarding", False)
declare("rdma_allow_tcp_fallback", True)
declare("rdma_disable_ibverbs", False)
declare("rdma_paths", "")
declare("interleave_async_endpoints", False)
declare("keep_cuda_tensors_on_device", False)
declare("post_mortem_on_error", False)
