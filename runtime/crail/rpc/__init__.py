"""Calls between processes: the client, the dispatcher, and what every server runs in."""
