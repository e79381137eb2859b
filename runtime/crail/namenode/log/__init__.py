"""The journal: how the state's changes reach the disk, and how the state is rebuilt from it."""
