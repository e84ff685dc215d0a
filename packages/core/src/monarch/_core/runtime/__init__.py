"""One process's place in the program: its links, its start and its end."""
