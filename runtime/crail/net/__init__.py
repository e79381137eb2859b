"""Sockets, verbs and device discovery."""
