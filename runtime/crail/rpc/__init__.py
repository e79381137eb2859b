"""Calls between processes: one channel interface, one dispatcher, one server shell."""
