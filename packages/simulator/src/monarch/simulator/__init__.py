"""Predict the time and memory of a tensor program on a cluster that you do not have.

Names load on first use, so that the `monarch` command can list its subcommands without torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monarch.tensor_engine import set_meta

    from ._calibration.machine import calibrate
    from ._hardware.files import HardwareError, load_hardware, save_hardware
    from ._hardware.spec import Hardware
    from ._mock_cuda import mock_cuda, mock_cuda_guard, patch_cuda, unmock_cuda
    from ._model.history import HistoryError
    from ._model.timing import RuntimeEstimator, TimingType
    from ._prediction import Prediction
    from ._simulator import Simulator, SimulatorBackendMode, SimulatorTraceMode
    from ._views.ir import Command, IRGraph, StorageEvent
    from ._views.page import Page
    from ._views.report import GroupReport, OutOfMemoryWarning, Report

__all__ = [
    "Command",
    "GroupReport",
    "Hardware",
    "HardwareError",
    "HistoryError",
    "IRGraph",
    "OutOfMemoryWarning",
    "Page",
    "Prediction",
    "Report",
    "RuntimeEstimator",
    "Simulator",
    "SimulatorBackendMode",
    "SimulatorTraceMode",
    "StorageEvent",
    "TimingType",
    "calibrate",
    "load_hardware",
    "mock_cuda",
    "mock_cuda_guard",
    "patch_cuda",
    "save_hardware",
    "set_meta",
    "unmock_cuda",
]

_HOMES = {
    "monarch.tensor_engine": "set_meta",
    "._calibration.machine": "calibrate",
    "._hardware.files": "HardwareError load_hardware save_hardware",
    "._hardware.spec": "Hardware",
    "._mock_cuda": "mock_cuda mock_cuda_guard patch_cuda unmock_cuda",
    "._model.history": "HistoryError",
    "._model.timing": "RuntimeEstimator TimingType",
    "._prediction": "Prediction",
    "._simulator": "Simulator SimulatorBackendMode SimulatorTraceMode",
    "._views.ir": "Command IRGraph StorageEvent",
    "._views.page": "Page",
    "._views.report": "GroupReport OutOfMemoryWarning Report",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(_import_module(module, __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
