"""A batch of paths takes short cuts, which must give just what each path would give alone."""

import itertools
import pathlib
import random

from crail.client.core.arguments import normalize_all
from crail.namenode.state import files
from crail.namenode.state.core import State, StoreSettings
from crail.wire.paths import normalize

NAMES = ["", ".", "..", "d", "f", ".x", "é", "\udc80", "a\0", "\0", "n" * 5000]
PATHS = [
    start + "/".join(names)
    for start in ("/", "")
    for count in (1, 2, 3)
    for names in itertools.product(NAMES, repeat=count)
]


def outcome(work, paths):
    try:
        return list(work(paths))
    except (OSError, ValueError) as error:
        return repr(error)


def test_a_list_is_normalized_as_its_paths_are():
    for odd in *PATHS, pathlib.PurePath("/d/f"):
        for paths in [odd], [odd, "/f"], ["/f", odd]:
            assert outcome(normalize_all, paths) == outcome(lambda p: map(normalize, p), paths)
    assert normalize_all(iter([])) == []


def test_a_list_is_found_as_its_paths_are():
    state = State(StoreSettings())
    for path in "/f", "/d/f", "/d/d/f":
        files.put(state, path, path.encode(), None, None, 1.0)
    paths = ["/", "/f", "/f/f", "/d", "/d/f", "/d/d", "/d/d/f", "/x", "/x/f", "/d/x", "/d/f/f"]
    paths = random.Random(1).choices(paths, k=2000)
    assert state.names.find_each(paths) == list(map(state.names.find, paths))
