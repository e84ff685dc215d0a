"""Results that arrive later."""
