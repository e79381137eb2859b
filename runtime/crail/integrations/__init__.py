"""Crail for other libraries: fsspec and xarray."""
