"""`crail cp`: `operands` picks a backend for each path, `plan` lists files, `transfer` copies."""
