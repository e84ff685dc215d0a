"""What runs on each process of a mesh: the interpreter of the command stream."""
