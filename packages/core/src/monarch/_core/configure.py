"""The functions that users read and change settings with.

Threading: settings belong to the process, so `configured` affects every thread.
"""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from monarch._core import settings

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _apply(changes: Mapping[str, Any], stacklevel: int) -> None:
    for key in changes:
        if not settings.is_declared(key):
            from difflib import get_close_matches

            known = [name for name in settings.everything() if settings.is_declared(name)]
            hint = "".join(f" Did you mean {m!r}?" for m in get_close_matches(key, known, 1, 0.8))
            message = f"invalid configuration key {key!r}: it has no effect here.{hint}"
            warnings.warn(message, stacklevel=stacklevel)
    settings.override({key: value for key, value in changes.items() if value is not None})


def configure(**changes: Any) -> None:
    """Change settings for this process and for the procs it spawns afterwards.

    A bad value raises TypeError and changes nothing. An unknown key warns. None is skipped.
    """
    _apply(changes, stacklevel=3)


@contextmanager
def configured(**changes: Any) -> Iterator[dict[str, Any]]:
    """Change settings for the length of a `with` block, which receives all of them."""
    before = settings.overrides()
    try:
        _apply(changes, stacklevel=4)
        yield get_global_config()
    finally:
        settings.replace_overrides(before)


def get_global_config() -> dict[str, Any]:
    """Every setting. Durations are strings such as "1m 30s"."""
    return settings.everything()


def get_runtime_config() -> dict[str, Any]:
    """The settings that `configure` has changed."""
    return settings.overrides()


def clear_runtime_config() -> None:
    """Undo every `configure`."""
    settings.replace_overrides({})


def parametrize_config(**key_to_values: Iterable[Any]) -> Decorator:
    """Run a pytest test under each combination of the values."""
    return _parametrize(list(key_to_values), itertools.product(*key_to_values.values()))


def parametrize_config_pointwise(**key_to_values: Iterable[Any]) -> Decorator:
    """Run a pytest test under the first value of each key, then the second, and so on."""
    columns = {key: list(values) for key, values in key_to_values.items()}
    lengths = {key: len(values) for key, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Every key needs the same number of values, but got {lengths}.")
    return _parametrize(list(columns), zip(*columns.values(), strict=True))


def _parametrize(keys: list[str], rows: Iterable[tuple[Any, ...]]) -> Decorator:
    import inspect

    import pytest

    if not keys:
        raise ValueError("Give at least one setting, as in cleanup_timeout=['1s', '5s'].")
    cases = [dict(zip(keys, row, strict=True)) for row in rows]
    ids = ["-".join(f"{key}={value}" for key, value in case.items()) for case in cases]

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(test)
        # Numbered, so that these decorators stack.
        name = f"_config_{len(signature.parameters)}"

        def run(*args: Any, **kwargs: Any) -> Any:
            with configured(**kwargs.pop(name)):
                return test(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with configured(**kwargs.pop(name)):
                return await test(*args, **kwargs)

        wrapper: Any = run_async if inspect.iscoroutinefunction(test) else run
        functools.update_wrapper(wrapper, test)
        extra = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*signature.parameters.values(), extra], key=lambda p: p.kind)
        wrapper.__signature__ = signature.replace(parameters=parameters)
        marked: Callable[..., Any] = pytest.mark.parametrize(name, cases, ids=ids)(wrapper)
        return marked

    return decorate
