"""The frame of the `monarch` command, and its subcommands. All run on the main thread."""
