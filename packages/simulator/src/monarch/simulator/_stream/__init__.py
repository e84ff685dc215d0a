"""The simulator's side of the tensor engine's command stream."""
