"""Subcommands of `monarch`. They import torch only when run, so that `--help` stays quick."""
