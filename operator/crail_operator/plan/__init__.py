"""Observed state in, actions out. A plan remembers nothing, so a new operator reaches the same."""
