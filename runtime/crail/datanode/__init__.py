"""The DataNode: an arena of pages, and the ways to reach it."""
