"""Carry what procs print to the controller."""
