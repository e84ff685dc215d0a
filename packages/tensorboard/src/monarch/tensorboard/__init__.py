"""Write TensorBoard event files from a mesh, without making the controller wait."""

from monarch.tensorboard._board import Tensorboard

__all__ = ["Tensorboard"]
