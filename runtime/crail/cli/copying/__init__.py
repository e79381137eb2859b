"""`crail cp` and `crail sync`.

`operands` picks a backend for each path, and `walk` lists a source. `plan` decides where cp's files
go, and `mirror` what sync must change, with `compare`. `transfer` copies.
"""
