"""Upstream's import paths for code sync."""

ALIASES = {
    "monarch._src.actor.code_sync": {"*": "monarch.code_sync"},
    "monarch._rust_bindings.monarch_extension.code_sync": {"*": "monarch.code_sync"},
}
