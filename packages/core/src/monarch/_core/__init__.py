"""The private implementation behind the facades of the core package."""
