"""What the NameNode knows and decides. No I/O: time comes in, changes go out."""
