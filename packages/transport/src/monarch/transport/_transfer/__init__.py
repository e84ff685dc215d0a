"""One-sided copies between the memories of processes."""
