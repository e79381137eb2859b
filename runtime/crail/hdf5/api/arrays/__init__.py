"""Reads and writes the elements of datasets, tile by tile."""
