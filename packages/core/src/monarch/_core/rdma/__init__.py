"""One-sided transfers between the processes of a mesh."""
