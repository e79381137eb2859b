"""Flat keys as a tree. Amazon S3 allows all of these keys, though MinIO does not."""

from hypothesis import given
from hypothesis import strategies as st

from crail.wire.keys import KeyTree
from crail.wire.paths import normalize

names = st.sampled_from(["a", "b", "", ".", ".."])
buckets = st.dictionaries(st.lists(names, min_size=1, max_size=4).map("/".join), st.booleans())


def arrange(objects):
    """Returns the files, the refused keys and the directories, each by its whole key."""
    tree = KeyTree()
    for key, is_empty in objects:
        tree.add(key, key, is_empty)
    files, refused, directories, pending = {}, {}, set(), [("", tree)]
    while pending:
        prefix, directory = pending.pop()
        directories.add(prefix)
        files |= {prefix + name: key for name, key in directory.files.items()}
        refused |= {prefix + rest: each.value for rest, each in directory.refused.items()}
        pending += ((f"{prefix}{name}/", below) for name, below in directory.directories.items())
    return files, refused, directories


@given(buckets)
def test_every_key_is_a_file_or_refused_or_an_empty_marker(objects):
    files, refused, directories = found = arrange(objects.items())
    assert found == arrange(reversed(objects.items()))
    assert all(path == key for path, key in (files | refused).items())
    for key, is_empty in objects.items():
        is_marker = is_empty and (key in directories or f"{key}/" in directories)
        assert (key in files) + (key in refused) + is_marker == 1
    for path in files:
        assert normalize(f"/{path}") == f"/{path}"
        assert f"{path}/" not in directories


def test_a_doubled_slash_takes_nobodys_place():
    files, refused, _ = arrange([("a/b", False), ("a//b", False)])
    assert (list(files), list(refused)) == (["a/b"], ["a//b"])


def test_all_below_an_object_is_kept_and_the_object_is_refused_unless_it_is_empty():
    files, refused, _ = arrange([("a", False), ("a/x", False), ("b", True), ("b/x", False)])
    assert (sorted(files), list(refused)) == (["a/x", "b/x"], ["a"])
