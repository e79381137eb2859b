import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from crail.hdf5.container import tree as trees
from crail.hdf5.container.tree import EMPTY, Tree

KEYS = st.builds(bytes, st.lists(st.integers(0, 3), min_size=1, max_size=4))
CHANGES = st.dictionaries(KEYS, st.none() | st.binary(max_size=4) | st.just(bytes(200)))


class Nodes(dict):
    def __init__(self):
        self.names = (b"%d" % number for number in itertools.count())

    def save(self, node):
        self[name := next(self.names)] = node
        return name

    def under(self, name):
        level, _, values = self[name]
        return {name}.union(*(self.under(child) for child in values if level))


@settings(max_examples=60)
@given(st.lists(CHANGES, max_size=8), KEYS)
def test_every_version_stays_a_sorted_map(history, prefix):
    nodes, versions = Nodes(), [(EMPTY, {})]
    size, trees.NODE_BYTES = trees.NODE_BYTES, 40
    try:
        for changes in history:
            (old, model), discarded = versions[-1], set()
            tree = Tree(nodes.__getitem__, old)
            root = tree.update(sorted(changes.items()), nodes.save, discarded.add)
            model = {key: value for key, value in (model | changes).items() if value is not None}
            versions.append((root, model))
            before, after = (nodes.under(name) if name else set() for name in (old, root))
            assert discarded == before - after
    finally:
        trees.NODE_BYTES = size
    for root, model in versions:
        tree = Tree(nodes.__getitem__, root)
        assert all(tree.get(key) == model.get(key) for key in [prefix, *model])
        for start in b"", prefix[:1], prefix:
            assert list(tree.scan(start)) == sorted(
                r for r in model.items() if r[0].startswith(start)
            )


def test_one_change_makes_a_node_or_two_for_each_level():
    nodes = Nodes()
    rows = [(b"%08d" % number, bytes(40)) for number in range(100_000)]
    root = Tree(nodes.__getitem__, EMPTY).update(rows, nodes.save)
    count = len(nodes)
    Tree(nodes.__getitem__, root).update([(b"00050000", b"new")], nodes.save)
    assert nodes[root].level == 2
    assert 3 <= len(nodes) - count <= 6
