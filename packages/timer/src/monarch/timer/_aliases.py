"""Upstream's import paths for the timer."""

_FUNCTIONS = {
    name: f"monarch.timer._functions:{name}"
    for name in (
        "execution_timer_start",
        "execution_timer_stop",
        "get_execution_timer_average_ms",
        "get_execution_timer_summary",
        "get_latest_timer_measurement",
        "get_time_perfcounter",
    )
}
_NAMES = {"ExecutionTimer": "monarch.timer:ExecutionTimer", **_FUNCTIONS}

ALIASES = {
    "monarch.timer.execution_timer": _NAMES,
    "monarch.timer.remote_execution_timer": _NAMES,
}
