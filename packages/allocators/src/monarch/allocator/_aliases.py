"""Monarch's other import paths for the allocators. Data only."""

_ALLOC = {name: f"monarch.allocator:{name}" for name in ("Alloc", "AllocConstraints", "AllocSpec")}

ALIASES = {
    "monarch._rust_bindings.hyperactor_extension.alloc": _ALLOC,
    "monarch._rust_bindings.monarch_hyperactor.alloc": _ALLOC,
    "monarch._src.actor.allocator": {"*": "monarch.allocator"},
}
