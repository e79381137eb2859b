"""`crail sync`."""

import os

import pytest

from tests.copying.trees import DATA, TREE, flipped, ids, on_disk, plant, put_tree, stored
from tests.process.commands import on_terminal


def inodes(root):
    return {name: (root / name).stat().st_ino for name in on_disk(root)}


def changed(before, after):
    return {name for name in after if before.get(name) != after[name]}


def test_only_what_differs_is_written_whatever_the_times_say(sync, fs, tmp_path):
    plant(tmp_path / "tree", TREE)
    assert sync("tree", "crail:///t") == []
    first = ids(fs, "/t")
    sync("tree", "crail:///t")
    assert (stored(fs, "/t"), ids(fs, "/t")) == (TREE, first)

    edits = {"many/7": b"8", "sub/deep/large": flipped(DATA, -1), "empty": b"grown"}
    for name, data in edits.items():
        old = (tmp_path / "tree" / name).stat()
        plant(tmp_path / "tree", {name: data})
        os.utime(tmp_path / "tree" / name, ns=(old.st_atime_ns, old.st_mtime_ns))
    (tmp_path / "tree/many/1").touch()
    put_tree(fs, "/t", {"many/9": b"0", "extra": b"stays"})
    before = ids(fs, "/t")
    sync("tree", "crail:///t")
    assert stored(fs, "/t") == TREE | edits | {"extra": b"stays"}
    assert changed(before, ids(fs, "/t")) == {*edits, "many/9"}

    plant(tmp_path / "back", TREE)
    before = inodes(tmp_path / "back")
    sync("crail:///t", "back")
    assert on_disk(tmp_path / "back") == stored(fs, "/t")
    assert changed(before, inodes(tmp_path / "back")) == {*edits, "extra"}


def test_a_dry_run_prints_what_delete_then_does(sync, fs, tmp_path):
    wanted = {"same": b"1", "other": b"2", "was-directory": b"3", "was-file/x": b"4"}
    before = {"same": b"1", "other": b"0", "was-directory/x": b"", "was-file": b"", "old/\n": b""}
    plant(tmp_path / "tree", wanted)
    (tmp_path / "tree/hollow").mkdir()
    put_tree(fs, "/t", before)
    assert sync("--delete", "--dry-run", "tree", "crail:///t").decode().splitlines() == [
        "remove\t/t/was-file",
        "remove\t/t/was-directory",
        "mkdir\t/t/was-file",
        "mkdir\t/t/hollow",
        "copy\t/t/other",
        "copy\t/t/was-directory",
        "copy\t/t/was-file/x",
        "remove\t/t/old",
    ]
    assert stored(fs, "/t") == before
    said = sync("tree", "crail:///t", code=1)
    assert [line.split(": ")[1] for line in said] == ["/t/was-file", "/t/was-directory"]
    assert stored(fs, "/t") == before | {"other": b"2"}
    sync("--delete", "tree", "crail:///t")
    assert (stored(fs, "/t"), fs.exists("/t/hollow"), fs.exists("/t/old")) == (wanted, True, False)


def test_delete_follows_no_link_in_the_target(sync, fs, tmp_path):
    put_tree(fs, "/t", {"dir/file": b"new", "file": b"old"})
    plant(tmp_path, {"outside/file": b"old", "out/gone/file": b""})
    for name in "dir", "surplus", "gone/link":
        (tmp_path / "out" / name).symlink_to(tmp_path / "outside")
    (tmp_path / "out/file").symlink_to(tmp_path / "outside/file")
    sync("--delete", "crail:///t", "out")
    assert on_disk(tmp_path) == {"outside/file": b"old", "out/dir/file": b"new", "out/file": b"old"}
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_nothing_is_removed_if_the_source_was_not_listed_whole(sync, fs, tmp_path):
    before = {"mounted/data": b"precious", "old": b"", "new/x": b""}
    put_tree(fs, "/t", before)
    plant(tmp_path / "tree", {"new": b"", "good": b"good"})
    (tmp_path / "tree/mounted").symlink_to("not-there")
    *_, note = sync("--delete", "tree", "crail:///t", code=1)
    assert "--delete was not carried out" in note
    assert stored(fs, "/t") == before | {"good": b"good"}
    sync("--delete", "--skip-links", "tree", "crail:///t")
    assert stored(fs, "/t") == {"mounted/data": b"precious", "new": b"", "good": b"good"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("none crail:///t", "No such file"),
        ("crail:///t crail:///t/", "into itself"),
        ("crail:///t crail:///t/sub", "into itself"),
        ("crail:///t/sub crail://localhost:{port}/t", "inside the target"),
        ("tar://::crail:///t/sub/empty.tar crail:///t", "inside the target"),
        (". crail:///t/file", "Not a directory"),
        ("- crail:///t/file", "cannot be compared"),
    ],
)
def test_a_missing_or_overlapping_source_changes_nothing(cluster, sync, fs, arguments, words):
    before = {"file": b"x", "sub/empty.tar": bytes(10240)}
    put_tree(fs, "/t", before)
    arguments = arguments.format(port=cluster.namenode.address.port)
    (said,) = sync("--delete", *arguments.split(), code=1)
    assert words in said
    assert stored(fs, "/t") == before


def test_one_file_goes_into_a_directory_and_removes_nothing(sync, fs, tmp_path):
    plant(tmp_path, {"file": b"new"})
    put_tree(fs, "/t", {"other": b"x"})
    sync("--delete", "file", "crail:///t")
    sync("crail:///t/file", "made/")
    assert stored(fs, "/t") == {"file": b"new", "other": b"x"}
    assert on_disk(tmp_path / "made") == {"file": b"new"}


def test_another_fsspec_file_system_as_the_target(sync, fs, tmp_path):
    put_tree(fs, "/t", {"run1/a": b"1", "same": b"2"})
    plant(tmp_path / "out", {"run1/a": b"0", "run[1]/deep/a": b"", "same": b"2"})
    before = inodes(tmp_path / "out")
    sync("--delete", "crail:///t", f"dir://out::file://{tmp_path}")
    assert on_disk(tmp_path / "out") == stored(fs, "/t")
    assert changed(before, inodes(tmp_path / "out")) == {"run1/a"}
    assert sorted(os.listdir(tmp_path / "out")) == ["run1", "same"]


def test_a_terminal_gets_a_bar_and_a_summary(cluster, fs, tmp_path):
    plant(tmp_path, {"same": DATA, "new": b"new"})
    put_tree(fs, "/t", {"same": DATA, "old": b""})
    shown = on_terminal(cluster, "sync", "--delete", tmp_path, "crail:///t")
    for words in "━", "Compared 1 file, 8.6Mi", "Copied 1 file, 3", "Removed 1 path":
        assert words in shown
