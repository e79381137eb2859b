"""The blocking client: it runs the core in the threads of its callers."""
