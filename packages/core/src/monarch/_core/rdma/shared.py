"""Move every tensor of a state dict in one batch. Threading: any thread."""

from __future__ import annotations

from typing import Any

from monarch import transport
from monarch._core.futures.future import Future
from monarch._core.rdma.handle import Handle


class Shared(Handle):
    """A picklable handle to the tensors that were given to `share`."""

    def __init__(self, tree: Any) -> None:
        self._layout, spans = transport.describe_tree(tree)
        if not spans:
            raise ValueError("There is no tensor, array or buffer to share in this value.")
        super().__init__(spans)

    def read_into(self, tree: Any, *, timeout: float | None = 60) -> Future[None]:
        """Overwrite the tensors of `tree` with the shared ones.

        Raises ValueError, before any byte moves, unless names, shapes and dtypes all match.
        """
        places, finish = transport.match_tree(self._layout, tree, writing=False)
        return self._start(self._transfer(places, False, timeout), finish)

    def write_from(self, tree: Any, *, timeout: float | None = 60) -> Future[None]:
        """Overwrite the shared tensors with those of `tree`, checked as in `read_into`."""
        places, _ = transport.match_tree(self._layout, tree, writing=True)
        return self._start(self._transfer(places, True, timeout))


def share(tree: Any) -> Shared:
    """Expose the tensors in a module, or in nested dicts, lists and tuples, without copying them.

    The handle sees later in-place updates, such as an optimizer's, until it is dropped. Numbers,
    strings and None in the tree are not transferred.
    """
    return Shared(tree)
