"""Ways to read a finished timeline. None of them changes it."""
