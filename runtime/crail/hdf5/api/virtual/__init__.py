"""Virtual datasets, whose values lie in other datasets."""
