"""Runs the rows in `groups` and reports them."""
