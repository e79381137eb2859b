"""The client of the store, and the tools that are built on it."""
