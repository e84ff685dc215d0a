"""The host agent: it starts, connects, watches and ends the processes of one host."""
