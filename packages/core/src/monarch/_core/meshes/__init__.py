"""Host, proc and actor meshes."""
