"""The `monarch` command. Its subcommands come from the `monarch.commands` entry points."""

from monarch.tools._cli.frame import Command, get_parser, main

__all__ = ["Command", "get_parser", "main"]

if __name__ == "__main__":
    main()
