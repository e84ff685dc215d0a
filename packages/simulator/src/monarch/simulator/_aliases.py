"""Monarch's import paths for the simulator. Threading: constant data."""


def _rows(*names: str) -> dict[str, str]:
    return {name: f"monarch.simulator:{name}" for name in names}


_ENTRY = _rows("Simulator", "SimulatorBackendMode", "SimulatorTraceMode")

ALIASES = {
    "monarch.simulator.interface": _ENTRY,
    "monarch.simulator.simulator": _ENTRY,
    "monarch.simulator.config": _rows("set_meta"),
    "monarch.simulator.profiling": _rows("RuntimeEstimator", "TimingType"),
    "monarch.simulator.ir": _rows("Command", "IRGraph"),
    "monarch.common.mock_cuda": _rows("mock_cuda", "mock_cuda_guard", "unmock_cuda"),
    "monarch.common._C": _rows("mock_cuda", "patch_cuda", "unmock_cuda"),
}
