"""A client's side of splits: creating a set, and taking, cutting and reading its splits."""
