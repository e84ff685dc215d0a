"""Spans and meters through OpenTelemetry, and a Perfetto timeline of a whole program.

`step_recorder` and `settle_hooks` are for plugins that run work of their own
outside endpoint calls, as the tensor engine does.
"""

from monarch._core.tracing.otel import get_meter, span, traced
from monarch._core.tracing.recording import settle_hooks, step_recorder
from monarch._core.tracing.session import trace

__all__ = ["get_meter", "settle_hooks", "span", "step_recorder", "trace", "traced"]
