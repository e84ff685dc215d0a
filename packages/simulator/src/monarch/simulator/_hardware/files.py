"""Read and write hardware files. Presets, hand-written files and profiles share one schema.

Threading: plain functions with no shared state.
"""

from __future__ import annotations

import difflib
import json
import math
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn

from .links import TRANSFER_KINDS
from .spec import Device, Hardware, Link, Measurement, OpSample, TransferSample

VERSION = 1
PRESETS = ("a100", "h100")
_DTYPES = ("float64", "float32", "tf32", "bfloat16", "float16", "float8", "int8")

HardwareLike = Hardware | str | os.PathLike[str]


class HardwareError(ValueError):
    """A hardware name or file cannot be used. The message names the key at fault."""


def load_hardware(source: HardwareLike) -> Hardware:
    """Load a preset by name, or a TOML file or calibration profile by path."""
    if isinstance(source, Hardware):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"hardware must be a preset name or a path, not {source!r}.")
    if isinstance(source, str) and source.lower() in PRESETS:
        return _parse(_preset(source.lower()), source)
    path = Path(source)
    try:
        text = path.read_text(encoding="utf-8")
        data = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except OSError as error:
        raise HardwareError(
            f"{str(source)!r} is neither a preset ({', '.join(PRESETS)}) nor a readable hardware "
            f"file: {error.strerror}."
        ) from None
    except ValueError as error:
        raise HardwareError(f"Hardware file {path} cannot be parsed: {error}") from None
    return _parse({"name": path.stem, **data}, str(path))


def save_hardware(hardware: Hardware, path: str | os.PathLike[str]) -> None:
    """Write `hardware` as TOML, or as JSON if the path ends in `.json`."""
    data = {
        "version": VERSION,
        "name": hardware.name,
        "device": {k: v for k, v in asdict(hardware.device).items() if v is not None},
        "links": {
            "within_host": asdict(hardware.within_host),
            "between_hosts": asdict(hardware.between_hosts),
        },
        "op_seconds": dict(hardware.op_seconds),
        "measurements": [asdict(m) for m in hardware.measurements],
    }
    target = Path(path)
    text = json.dumps(data) if target.suffix == ".json" else "\n".join(_toml_lines(data, ""))
    target.write_text(text + "\n", encoding="utf-8")


def _toml_lines(table: Mapping[str, Any], prefix: str) -> Iterator[str]:
    # The schema's leaves are strings, numbers and rows of them, which JSON spells as TOML does.
    def spell(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    for key, value in table.items():
        if isinstance(value, tuple):
            yield from (f"{key} = [", *(f"  {spell(row)}," for row in value), "]")
        elif not isinstance(value, dict | list):
            yield f"{key if key.isidentifier() else spell(key)} = {spell(value)}"
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield f"\n[{prefix}{key}]"
            yield from _toml_lines(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            for item in value:
                yield f"\n[[{prefix}{key}]]"
                yield from _toml_lines(item, f"{prefix}{key}.")


def _preset(name: str) -> dict[str, Any]:
    file = resources.files(__package__) / "presets" / f"{name}.toml"
    return tomllib.loads(file.read_text(encoding="utf-8"))


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = _merged(base[key], value) if nested else value
    return result


class _Table:
    """One table of a file, which knows its own dotted name for error messages."""

    def __init__(self, data: Any, source: str, path: str, keys: Iterable[str] | None) -> None:
        self.source, self.path = source, path
        if not isinstance(data, dict):
            self.fail("", f"must be a table, not {data!r}")
        self.data: dict[str, Any] = data
        allowed = list(data if keys is None else keys)
        for key in data:
            if key not in allowed:
                close = difflib.get_close_matches(key, allowed, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(allowed)}."
                self.fail(key, f"is not a known key. {hint}")

    def name(self, key: str) -> str:
        return ".".join(part for part in (self.path, key) if part)

    def fail(self, key: str, problem: str) -> NoReturn:
        raise HardwareError(f"Hardware file {self.source}: {self.name(key)} {problem}")

    def required(self, key: str) -> Any:
        if key not in self.data:
            self.fail(key, 'is missing. Add it, or start from a preset with base = "h100".')
        return self.data[key]

    def table(self, key: str, keys: Iterable[str] | None) -> _Table:
        return _Table(self.required(key), self.source, self.name(key), keys)

    def positive(self, key: str) -> float:
        value = self.required(key)
        if not _is_number(value) or value <= 0:
            self.fail(key, f"must be a number above 0, not {value!r}")
        return float(value)

    def seconds(self, key: str) -> float:
        value = self.data.get(key, 0.0)
        if not _is_number(value) or value < 0:
            self.fail(key, f"must be a number of seconds, 0 or more, not {value!r}")
        return float(value)

    def share(self, key: str) -> float:
        value = self.data.get(key, 1.0)
        if not _is_number(value) or not 0 < value <= 1:
            self.fail(key, f"must be a share of the peak, above 0 and at most 1, not {value!r}")
        return float(value)

    def array(self, key: str) -> list[Any]:
        value = self.data.get(key, [])
        if not isinstance(value, list):
            self.fail(key, f"must be an array, not {value!r}")
        return value

    def rows(self, key: str, fields: tuple[str, ...], texts: int) -> list[list[Any]]:
        """Rows of `texts` strings, then numbers, the last two of which are above 0."""
        for index, row in enumerate(self.array(key)):
            if not (
                isinstance(row, list)
                and len(row) == len(fields)
                and all(isinstance(cell, str) for cell in row[:texts])
                and all(_is_number(cell) and cell >= 0 for cell in row[texts:])
                and min(row[-2:]) > 0
            ):
                self.fail(f"{key}[{index}]", f"must be [{', '.join(fields)}], not {row!r}")
        return self.array(key)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _parse(data: dict[str, Any], source: str) -> Hardware:
    version = data.get("version", VERSION)
    if version != VERSION:
        raise HardwareError(
            f"Hardware file {source}: version is {version!r}, but this release reads version "
            f"{VERSION}. Upgrade, or run `monarch calibrate` again."
        )
    keys = ("version", "name", "base", "device", "links", "op_seconds", "measurements")
    top = _Table(data, source, "", keys)
    if "base" in data:
        if data["base"] not in PRESETS:
            top.fail("base", f"must be one of {', '.join(PRESETS)}, not {data['base']!r}")
        top = _Table(_merged(_preset(data["base"]), data), source, "", keys)
    if not isinstance(top.required("name"), str):
        top.fail("name", f"must be a string, not {top.data['name']!r}")
    device = _device(top.table("device", Device.__dataclass_fields__))
    links = top.table("links", ("within_host", "between_hosts"))
    times = _Table(top.data.get("op_seconds", {}), source, "op_seconds", None)
    for key, value in times.data.items():
        if isinstance(value, dict):
            times.fail(key, 'is a table. Quote an op name that has dots: "aten.mm" = 1e-3')
    return Hardware(
        name=top.data["name"],
        device=device,
        within_host=_link(links, "within_host"),
        between_hosts=_link(links, "between_hosts"),
        op_seconds={key: times.seconds(key) for key in times.data},
        measurements=tuple(
            _measurement(_Table(m, source, f"measurements[{i}]", Measurement.__dataclass_fields__))
            for i, m in enumerate(top.array("measurements"))
        ),
    )


def _device(table: _Table) -> Device:
    flops = table.table("flops", _DTYPES)
    rates = {dtype: flops.positive(dtype) for dtype in flops.data}
    flops.required("float32")
    return Device(
        memory_bytes=table.positive("memory_bytes"),
        memory_bandwidth=table.positive("memory_bandwidth"),
        flops=rates,
        memory_efficiency=table.share("memory_efficiency"),
        compute_efficiency=table.share("compute_efficiency"),
        attention_efficiency=(
            table.share("attention_efficiency") if "attention_efficiency" in table.data else None
        ),
        launch_seconds=table.seconds("launch_seconds"),
        host_bandwidth=table.positive("host_bandwidth") if "host_bandwidth" in table.data else None,
        compute_capability=(
            table.positive("compute_capability")
            if "compute_capability" in table.data
            else Device.compute_capability
        ),
    )


def _link(links: _Table, key: str) -> Link:
    table = links.table(key, Link.__dataclass_fields__)
    return Link(table.positive("bandwidth"), table.seconds("latency"), table.share("efficiency"))


def _measurement(table: _Table) -> Measurement:
    procs = table.positive("procs")
    if not procs.is_integer():
        table.fail("procs", f"must be a whole number, not {procs!r}")
    transfers = [TransferSample(*r) for r in table.rows("transfers", TransferSample._fields, 1)]
    for index, sample in enumerate(transfers):
        if sample.kind not in TRANSFER_KINDS:
            table.fail(f"transfers[{index}]", f"must start with one of {', '.join(TRANSFER_KINDS)}")
    return Measurement(
        procs=int(procs),
        launch_seconds=table.seconds("launch_seconds"),
        ops=tuple(OpSample(*row) for row in table.rows("ops", OpSample._fields, 3)),
        transfers=tuple(transfers),
    )
