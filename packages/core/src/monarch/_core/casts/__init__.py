"""Casts to large meshes, down a tree of host agents, with replies merged on the way up."""
