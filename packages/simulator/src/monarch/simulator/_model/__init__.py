"""The event model: steps go in, a timeline for each group of ranks comes out."""
