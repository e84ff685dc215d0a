"""`python -m monarch.tools`, the same as `monarch`."""

from monarch.tools.cli import main

main()
