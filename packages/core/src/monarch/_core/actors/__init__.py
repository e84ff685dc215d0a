"""Actors, their endpoints and the messages between them."""
