"""The NameNode: names, the block map, small values and membership, kept in a journal."""
