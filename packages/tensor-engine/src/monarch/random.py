"""The random state of the active mesh's workers, as distributed tensors."""

from monarch.tensor_engine._remote.rng import (
    State,
    get_state,
    make_deterministic,
    new_state,
    set_state,
)

__all__ = ["State", "get_state", "make_deterministic", "new_state", "set_state"]
