"""Upstream's import paths for the debugger."""

ALIASES = {
    "monarch._src.actor.debugger": {"*": "monarch.debugger"},
    "monarch._src.actor.debugger.debug_controller": {"*": "monarch.debugger"},
    "monarch._src.actor.debugger.debug_session": {"*": "monarch.debugger"},
}
