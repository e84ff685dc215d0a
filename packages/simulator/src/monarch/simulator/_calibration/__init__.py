"""Measure this machine, to make a hardware profile of it."""
