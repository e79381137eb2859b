"""Seeded random input for what the mount and the plugin read but do not control."""

import os
import random
import stat
import subprocess
from types import SimpleNamespace

from crail.mount.metadata import RESERVED, Metadata
from crail.mount.mountinfo import mounts_of
from crail.mount.processes import LocalProcesses
from crail.wire.attrs import TIMES
from crail_csi.inspector import Inspector, InspectorClient
from tests.mount.mounts import require_fuse


def entry_with(attrs, is_dir):
    return SimpleNamespace(attrs=attrs, is_dir=is_dir, mtime=1.5, is_read_only=False)


def test_any_attrs_give_metadata_that_the_kernel_takes_and_that_is_stored_unchanged():
    pieces = [b"100755", b"40700", b"120777", b"60644", b"4294967295", b"9" * 30, b"1 -2 3"]
    pieces += [b"0", b"7", b" ", b"-", b"\n", b"\0", b"\xff", "٣".encode()]
    keys = TIMES, "posix.mode", "posix.uid", "posix.gid", "posix.other", "k", ""
    rng, modes = random.Random(1), set()
    for _ in range(3000):
        chosen, is_dir = rng.sample(keys, rng.randrange(5)), rng.random() < 0.3
        attrs = {key: b"".join(rng.choices(pieces, k=rng.randrange(3))) for key in chosen}
        found = Metadata.of(entry_with(attrs, is_dir))
        modes.add(stat.filemode(found.mode)[0])
        assert stat.S_ISDIR(found.mode) == is_dir
        assert all(0 <= (id or 0) < 0xFFFFFFFF for id in (found.uid, found.gid))
        assert found.user == {key: attrs[key] for key in attrs if not key.startswith(RESERVED)}
        assert Metadata.of(entry_with(dict(found.changes_from(None)), is_dir)) == found
    assert modes == {"-", "d", "l"}


def test_a_mount_is_found_in_the_kernels_table_whatever_its_name(tmp_path):
    require_fuse()
    pieces, rng = [*" \t\n\r\\#-é\u2028\udcff", "\\040", " - "], random.Random(1)
    for number in range(10):
        (path := tmp_path / f"{''.join(rng.choices(pieces, k=6))}{number}").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "-", path], check=True)
        found = [(each.type, each.is_read_only) for each in mounts_of() if each.path == str(path)]
        subprocess.run(["umount", "--no-canonicalize", path], check=True)
        assert found == [("tmpfs", True)]


def test_the_plugin_answers_a_mount_only_about_its_pod_and_outlasts_any_question(tmp_path):
    me, other, members = os.getpid(), os.getppid(), set()
    inspector = Inspector(SimpleNamespace(has_thread=members.__contains__), tmp_path / "socket")
    client, rng = InspectorClient(str(tmp_path / "socket")), random.Random(1)
    with open(tmp_path / "f", "wb") as file:
        inode = os.fstat(file.fileno()).st_ino
        words = (
            "has_open",
            "is_bystander",
            me,
            other,
            inode,
            0,
            -1,
            "9" * 200,
            "",
            "\0",
            "٣",
            "../1",
        )
        assert LocalProcesses().has_open(me, inode, 1000)
        for _ in range(500):
            assert not client._ask(rng.choice(words[:3]), *rng.choices(words, k=rng.randrange(5)))
        assert not client.has_open(me, inode, 1000)
        assert not client.is_bystander(other, (me,))
        members.add(me)
        assert client.has_open(me, inode, 1000)
        assert client.is_bystander(other, (me,))
        inspector.close()
        assert not client.has_open(me, inode, 1000)
