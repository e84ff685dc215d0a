"""Code and state of your own on the workers: remote functions and what is built on them."""
