"""Copies out of archives that the real `tar` and `zip` have made."""

import io
import os
import random
import subprocess

import pytest

from crail.cli.copying.archives import TarBackend, ZipBackend
from crail.cli.copying.backend import Kind, join
from crail.cli.copying.remote import translate_errors
from crail.cli.copying.store import StoreBackend
from tests.copying.trees import DATA, flipped, on_disk, plant, put_tree, stored, sync_here
from tests.lab.programs import path_with
from tests.process.commands import datanodes_paused

FILES = {
    "empty": b"",
    "日本語/café [1]": b"odd",
    "sub/" + "long" * 50: DATA[:300_000],
    **{f"many/{n}": DATA[n : n + 1000] for n in range(100)},
}


@pytest.fixture
def shell(tmp_path):
    environment = os.environ | {"PATH": path_with("tar", "zip", "gzip", "bzip2", "xz", "zstd")}
    return lambda line: subprocess.run(line, shell=True, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    ("command", "url"),
    [
        ("tar -cSf a.tar set", "tar://set::./a.tar"),
        ("tar -czSf a.tgz --format=posix -C set .", "tar://::a.tgz"),
        ("XZ_OPT=-0 tar -cJf 'no [suffix]' ./set", "tar://./set/::no [suffix]"),
        ("tar -cjPf a.tar.bz2 $PWD/set", "tar://{here}/set::a.tar.bz2"),
        ("tar --zstd -g snapshot -V label -cf a.tar.zst set", "tar://set::file://a.tar.zst"),
        ("zip -qry a.zip set", "zip://set::a.zip"),
        ("cd set && LC_ALL=C zip -qrD - . | cat > ../a.zip", "zip://::a.zip"),
    ],
)
def test_every_file_has_its_own_bytes(cp, fs, shell, tmp_path, command, url):
    plant(tmp_path / "set", FILES)
    shell("cd set && ln many/1 hard && ln -s ../many/2 sub/soft && ln -s 日本語 folder")
    shell("cd set && truncate -s 300K sparse && echo middle >> sparse && truncate -s 1M sparse")
    shell(command)
    cp("-r", url.format(here=tmp_path), "crail:///set")
    assert stored(fs, "/set") == on_disk(tmp_path / "set") | {"folder/café [1]": b"odd"}


def test_a_file_system_that_threads_cannot_share(cp, fs, shell, tmp_path):
    """Behind `dir://`, it is fsspec's own that reads the tar."""
    files = {f"{n}": DATA[n : n + 80_000] for n in range(100)}
    plant(tmp_path / "set", files)
    shell("tar -cf a.tar set")
    cp("-r", "dir://set::tar://::a.tar", "crail:///set")
    assert stored(fs, "/set") == files


def test_a_repeated_member_ends_as_tar_would_extract_it(cp, fs, shell, tmp_path):
    shell("mkdir out && echo one > a && ln a b && tar -cf a.tar a b a")
    shell("rm a && echo two > a && tar -rf a.tar ./a && tar -xf a.tar -C out")
    cp("-r", "tar://::a.tar", "crail:///out")
    assert stored(fs, "/out") == on_disk(tmp_path / "out") == {"a": b"two\n", "b": b"one\n"}


@pytest.mark.parametrize(("kind", "command"), [("tar", "tar -cPf"), ("zip", "zip -qry")])
def test_what_leads_elsewhere_is_named(cp, fs, shell, tmp_path, kind, command):
    plant(tmp_path, {"in/set/good": b"good", "in/beside": b"beside", "above": b"above"})
    shell("cd in/set && ln -s ../beside near && ln -s $PWD/good absolute && ln -s ../../above far")
    shell(f"cd in && ln -s self set/self && {command} ../a.{kind} set beside ../above")
    said = cp("-r", f"{kind}://set::a.{kind}", "crail:///set", code=1)
    names = [line.split(": ")[1].removeprefix(f"{kind}://set/") for line in said]
    assert (names, stored(fs)) == (["absolute", "far", "near", "self"], {"set/good": b"good"})
    above, *_ = cp("-r", f"{kind}://::a.{kind}", "crail:///all/in", code=1)
    assert above.startswith(f"Error: {kind}://../above: not copied")
    assert set(stored(fs, "/all")) == {"in/beside", "in/set/good", "in/set/near"}


@pytest.mark.parametrize(
    ("flags", "damage"),
    [
        ("-cf", lambda archive: archive[:1536]),  # At the end of a member.
        ("-cf", lambda archive: flipped(archive, 1540)),  # In the second header.
        ("-cf", lambda archive: archive[:1536] + bytes(512) + archive[2048:]),  # It is zeroed.
        ("-czf", lambda archive: archive * 2),
        ("-czf", lambda archive: flipped(archive, 700)),  # Only the checksum shows this.
    ],
)
def test_a_damaged_tar_is_not_taken_for_a_shorter_one(sync, fs, shell, tmp_path, flags, damage):
    plant(tmp_path, {"a": DATA[:1000], "b": DATA[1000:100_000], "c": b"c"})
    shell(f"tar {flags} whole a b c")
    (tmp_path / "damaged").write_bytes(damage((tmp_path / "whole").read_bytes()))
    put_tree(fs, "/t", {"b": b"precious"})
    (said,) = sync("--delete", "tar://::damaged", "crail:///t", code=1)
    assert said.startswith("Error: damaged: ")
    assert stored(fs, "/t") == {"b": b"precious"}


def files_in(backend, directory):
    for name, entry in backend.scandir(directory):
        if entry.kind is Kind.DIRECTORY:
            yield from files_in(backend, join(directory, name))
        elif entry.kind is Kind.REFUSED:
            raise OSError(entry.reason)
        else:
            yield b"".join(backend.read(join(directory, name)))


@pytest.mark.parametrize(
    ("kind", "command"),
    [("tar", "tar -cb1 --format=posix -f"), ("tar", "tar -czf"), ("zip", "zip -qr")],
)
def test_random_damage_gives_an_error_or_the_right_bytes(shell, tmp_path, kind, command):
    plant(tmp_path / "set", {"a": b"a" * 600, "sub/" + "long" * 30: b"b" * 600})
    shell(f"ln -s a set/soft && ln set/a set/hard && {command} whole.{kind} set")
    whole, dice, refusals = (tmp_path / f"whole.{kind}").read_bytes(), random.Random(0), 0
    for _ in range(400):
        start = dice.randrange(len(whole))
        rest = whole[start + dice.choice([0, 1, 1, 1, 4, len(whole)]) :]
        damaged = io.BytesIO(whole[:start] + dice.randbytes(dice.choice([0, 1, 1, 4])) + rest)
        try:
            with translate_errors("archive"):
                backend = (TarBackend if kind == "tar" else ZipBackend)(damaged)
            found = list(files_in(backend, f"{kind}://"))
        except OSError:
            refusals += 1
            continue
        if "posix" in command:  # Without compression, a tar has no checksum for its data.
            assert [len(data) for data in found] == [600] * 4
        else:
            assert sorted(found) == [b"a" * 600] * 3 + [b"b" * 600]
    assert refusals > 100


def test_a_zips_bad_members_are_named(cp, fs, shell, tmp_path):
    plant(tmp_path, {"bad": DATA[:1000], "good": b"good", "locked": b"locked"})
    shell("zip -q0 a.zip bad good && zip -qP password a.zip locked")
    fs.put("/a.zip", flipped((tmp_path / "a.zip").read_bytes(), 500))
    bad, locked = cp("--glob", "zip://*::crail:///a.zip", "crail:///t/", code=1)
    assert ("CRC" in bad, "encrypted" in locked) == (True, True)
    assert stored(fs, "/t") == {"good": b"good"}


def test_an_archive_in_a_store_that_stalls_ends_the_command(
    cluster, crail, fs, shell, tmp_path, monkeypatch
):
    monkeypatch.setenv("CRAIL_TRANSPORT", "tcp")
    plant(tmp_path, {"a": DATA[:100_000]})
    shell("tar -cf a.tar a")
    fs.put("/a.tar", (tmp_path / "a.tar").read_bytes())
    with datanodes_paused(cluster):
        crail("--timeout=0.5", "cp", "-r", "tar://::crail:///a.tar", "crail:///t", code=3)


class CountingFile(io.BytesIO):
    count = 0

    def read(self, size=-1):
        self.count += len(data := super().read(size))
        return data


def test_a_compressed_tar_is_read_a_fixed_number_of_times(fs, shell, tmp_path):
    """The members are against the order of their names, of mixed sizes, and each has two links."""
    files = {f"{n:02}": DATA[n * 300_000 :][: 30_000 if n % 2 else 300_000] for n in range(20)}
    plant(tmp_path / "set", files)
    shell("cd set && for n in *; do ln $n hard$n; ln -s $n soft$n; done")
    shell("cd set && tar -czf ../a.tgz $(ls -r)")
    put_tree(
        fs, "/t", {name: flipped(data, -1) for name, data in on_disk(tmp_path / "set").items()}
    )

    archive = CountingFile((tmp_path / "a.tgz").read_bytes())
    sync_here(TarBackend(archive), "tar://", StoreBackend(fs), "/t")
    assert stored(fs, "/t") == on_disk(tmp_path / "set")
    # Once to list it, once to compare and once to copy.
    assert archive.count < 3.1 * len(archive.getvalue())
