"""h5py's high-level API, on containers in the store.

Start at `file`, `group` and `dataset`, which have the classes that users see. Each open file has a
`session`, which talks to the ObjectServers through `servers`. `traversal` follows paths, and
`linking` changes them. Below those, `arrays` reads and writes elements, and `values` converts them.
"""
