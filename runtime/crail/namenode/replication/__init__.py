"""Standbys and failover. `protocol` makes the decisions, and the rest carries them out."""
