"""`crail cp`."""

import contextlib
import fcntl
import functools
import http.server
import os
import signal
import subprocess
import sys
import termios
import threading
import zipfile
from pathlib import Path

import fsspec
import pytest

from crail.cli.copying.remote import RemoteBackend
from tests.copying.trees import DATA, TREE, on_disk, plant, stored
from tests.process.commands import datanodes_paused, on_terminal, start
from tests.waiting import until


def test_a_tree_goes_in_across_and_out(cp, fs, tmp_path):
    plant(tmp_path / "tree", TREE)
    (tmp_path / "tree/hollow").mkdir()
    assert cp("-r", "--replication", "2", "tree", "crail:///one") == []
    assert stored(fs, "/one") == TREE
    assert {stat.replication for stat in fs.stat_many(f"/one/{name}" for name in TREE)} == {2}
    cp("-r", "crail:///one", "crail:///two")
    cp("-r", "crail:///two", "back")
    assert on_disk(tmp_path / "back") == TREE
    assert (tmp_path / "back/hollow").is_dir()


@pytest.mark.parametrize(
    "arguments",
    [
        "src there",
        "src/ new/",
        "src/. there",
        "src/a src/sub there/",
        "src/sub/.. there",
        "src/a old",
    ],
)
def test_files_land_where_cp_puts_them(cp, fs, tmp_path, arguments):
    *sources, target = arguments.split()
    before = {"there/kept": b"kept", "old": b"old"}
    plant(tmp_path, {"src/a": b"a", "src/sub/b": b"b"})
    plant(tmp_path / "model", before)
    fs.put_many(before)
    subprocess.run(["cp", "-r", *sources, f"model/{target}"], cwd=tmp_path, check=True)
    cp("-r", *sources, f"crail:///{target}")
    assert stored(fs) == on_disk(tmp_path / "model")


def test_a_scheme_has_no_case_but_a_name_has(cp, fs, tmp_path):
    with zipfile.ZipFile(tmp_path / "A.zip", "w") as archive:
        archive.writestr("Name", b"found")
    cp(f"ZIP://Name::File://{tmp_path}/A.zip", "CRAIL:///")
    assert stored(fs) == {"Name": b"found"}


def test_streams_and_devices(cp, fs, tmp_path):
    cp("-", "crail:///piped", input=DATA)
    assert cp("crail:///piped", "-") == DATA
    cp("/dev/stdin", "crail:///new/", input=b"named")
    assert cp("crail:///new/stdin", "/dev/stdout") == b"named"
    for arguments, closed in (["-", "crail:///piped"], 0), (["crail:///piped", "-"], 1):
        said = cp(*arguments, code=1, preexec_fn=functools.partial(os.close, closed))
        assert said == ["Error: Bad file descriptor"]
    assert fs.get("/piped") == DATA


def waiting_in(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def test_a_lull_in_non_blocking_input_is_not_its_end(cluster, fs):
    theirs, ours = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with start(cluster, "cp", "-", "crail:///f", stdin=theirs) as copy, open(ours, "wb", 0) as pipe:
        for part in b"one ", b"two ", b"three":
            pipe.write(part)
            until(lambda: not waiting_in(theirs))
    os.close(theirs)
    assert (copy.returncode, fs.get("/f")) == (0, b"one two three")


@pytest.mark.parametrize("command", ["cp crail:///f -", "cp crail:///f /dev/stdout", "cat /f"])
def test_a_slow_reader_of_non_blocking_output_gets_it_all(cluster, fs, monkeypatch, command):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")  # As in the image.
    fs.put("/f", DATA)
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    with start(cluster, *command.split(), stdout=theirs) as copy, open(ours, "rb") as pipe:
        os.close(theirs)
        until(lambda: waiting_in(ours))
        found = pipe.read()
    assert (copy.returncode, found == DATA) == (0, True)


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1"])
def test_a_descriptor_that_leads_to_a_file_is_written_in_place(cluster, fs, tmp_path, name):
    fs.put("/f", b"copied ")
    with open(tmp_path / "log", "wb", buffering=0) as log:
        log.write(b"before ")
        assert start(cluster, "cp", "crail:///f", name, stdout=log).wait(60) == 0
        log.write(b"after")
    assert on_disk(tmp_path) == {"log": b"before copied after"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(cp, fs, tmp_path):
    fs.put("/f", b"new")
    plant(tmp_path, {"f": b"old"})
    os.chown(tmp_path / "f", 1234, 5678)
    cp("crail:///f", "f")
    found = (tmp_path / "f").stat()
    assert (found.st_uid, found.st_gid, on_disk(tmp_path)) == (1234, 5678, {"f": b"new"})


def test_what_cannot_be_copied_is_named_and_the_rest_is_copied(cp, fs, tmp_path):
    tree = tmp_path / "tree"
    plant(tree, {"sub/file": b"x", os.fsdecode(b"caf\xe9"): b"", os.fsdecode(b"\xff/in"): b""})
    links = {"to-file": "sub/file", "to-dir": "sub", "broken": "no", "up": ".", "self": "self"}
    for name, leads_to in links.items():
        (tree / name).symlink_to(leads_to)
    os.mkfifo(tree / "fifo")
    assert cp("-r", "tree", "crail:///t", code=1) == [
        "Error: tree/broken: not copied: a broken symbolic link",
        r"Error: tree/caf\xe9: not copied: its name is not UTF-8, which names in the store must be",
        "Error: tree/fifo: not copied: a special file, such as a socket, pipe or device",
        "Error: tree/self: Too many levels of symbolic links",
        "Error: tree/up: not copied: a symbolic link that makes a cycle",
        r"Error: tree/\xff: not copied: its name is not UTF-8, which names in the store must be",
        "Note: followed 2 symbolic links",
    ]
    assert stored(fs, "/t") == {"sub/file": b"x", "to-dir/file": b"x", "to-file": b"x"}
    *_, note = cp("-r", "--skip-links", "tree", "crail:///p", code=1)
    assert note == "Note: left out 5 symbolic links"
    assert stored(fs, "/p") == {"sub/file": b"x"}


def test_a_link_out_of_the_source_is_followed_only_when_asked(cp, fs, tmp_path):
    plant(tmp_path, {"tree/sub/file": b"x", "tree-private/diary": b"secret"})
    links = {
        "absolute": tmp_path / "tree/sub/file",
        "chain": "out/diary",
        "out": "../tree-private",
        "sub/round": "../../tree/sub/file",
    }
    for name, leads_to in links.items():
        (tmp_path / "tree" / name).symlink_to(leads_to)
    (tmp_path / "named").symlink_to("tree")
    inside = {"absolute": b"x", "sub/file": b"x", "sub/round": b"x"}
    chain, out, _ = cp("-r", "named", "crail:///t", code=1)
    assert chain.startswith("Error: named/chain: not copied: a symbolic link out of the source")
    assert out.endswith(f"to {tmp_path}/tree-private; -L follows it")
    assert stored(fs, "/t") == inside
    cp("-r", "--glob", "tree/*", "tree/*/diary", "crail:///matched/", code=1)
    assert stored(fs, "/matched") == inside
    cp("-rL", "named", "crail:///t")
    assert stored(fs, "/t") == inside | {"chain": b"secret", "out/diary": b"secret"}


def test_one_bad_file_does_not_lose_its_batch(cp, fs, tmp_path):
    plant(tmp_path / "tree", {"a": b"a", "b": b"b", "c": b"c"})
    fs.mkdir("/t/b")
    assert cp("-r", "tree/.", "crail:///t", code=1) == ["Error: /t/b: Is a directory"]
    assert stored(fs, "/t") == {"a": b"a", "c": b"c"}


def test_it_writes_only_under_its_target(cp, fs, tmp_path):
    fs.put_many({"/t/dir/file": b"new", "/t/file": b"new", "/t/private": b"new"})
    plant(tmp_path, {"outside/file": b"old", "out/t/private": b"old"})
    (tmp_path / "out/t/private").chmod(0o600)
    (tmp_path / "out/t/dir").symlink_to(tmp_path / "outside")
    (tmp_path / "out/t/file").symlink_to(tmp_path / "outside/file")
    (said,) = cp("-r", "crail:///t", "out", code=1)
    assert "out/t/dir: a symbolic link" in said
    assert on_disk(tmp_path / "outside") == {"file": b"old"}
    assert (tmp_path / "out/t/file").read_bytes() == b"new"
    assert (tmp_path / "out/t/private").stat().st_mode & 0o777 == 0o600

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("top/good", "good")
        archive.writestr("top/../escaped", "bad")
    (said,) = cp("-r", "zip://top::a.zip", "crail:///t/dir/z", code=1)
    assert "would lead out of the target" in said
    assert stored(fs, "/t/dir") == {"file": b"new", "z/good": b"good"}


def test_other_urls(cp, fs, tmp_path):
    plant(tmp_path / "www", {"data": DATA})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        said = cp(f"{site}/data", f"{site}/none", "crail:///web/", code=1)
        server.shutdown()
    assert said == [f"Error: {site}/none: No such file or directory"]
    cp("-r", "crail:///web", f"dir://by-fsspec::file://{tmp_path}")
    cp("-r", "crail:///web", f"file://{tmp_path}/by-file")
    assert on_disk(tmp_path / "by-fsspec") == on_disk(tmp_path / "by-file") == {"data": DATA}


@pytest.mark.parametrize("protocol", ["memory", "local"])
def test_a_failed_copy_to_another_file_system_keeps_the_old_file(protocol, tmp_path):
    def chunks():
        yield DATA
        raise KeyboardInterrupt

    other, path = fsspec.filesystem(protocol), str(tmp_path / "[a]/file")
    RemoteBackend(other).mkdir(str(tmp_path / "[a]"))
    RemoteBackend(other).write(path, [b"old"])
    with pytest.raises(KeyboardInterrupt):
        RemoteBackend(other).write(path, chunks())
    assert (other.find(str(tmp_path)), other.cat_file(path)) == ([path], b"old")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_upload_publishes_nothing(cluster, fs, number, code):
    fs.put("/f", b"old")
    with start(
        cluster, "cp", "-", "crail:///f", stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as copy:
        copy.stdin.write(DATA)
        copy.stdin.flush()
        until(cluster.used)
        copy.send_signal(number)
        assert (copy.wait(60), copy.stderr.read()) == (code, b"")
    assert fs.get("/f") == b"old"
    until(lambda: cluster.used() == 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_download_leaves_no_partial_file(cluster, fs, tmp_path, number):
    def has_begun():
        with contextlib.suppress(FileNotFoundError):
            links = map(os.readlink, Path(f"/proc/{copy.pid}/fd").iterdir())
            return sum(link.startswith(f"{tmp_path}/") for link in links) == 2

    fs.put_many({"/d/a": DATA, "/d/b": DATA})
    plant(tmp_path, {"a": b"old"})
    with datanodes_paused(cluster):
        copy = start(cluster, "cp", "-r", "crail:///d/.", tmp_path)
        until(has_begun)
        copy.send_signal(number)
    assert copy.wait(60) in (-signal.SIGKILL, 130)
    whole = {("a", b"old"), ("a", DATA), ("b", DATA)}
    assert set(on_disk(tmp_path).items()) <= whole
    assert (tmp_path / "a").exists()


def test_a_full_cluster_ends_the_copy_with_one_line(cp, fs, tmp_path):
    for name in "abc":
        with open(tmp_path / name, "wb") as file:
            file.truncate(160 << 20)
    (said,) = cp("-r", ".", "crail:///full", code=1)
    assert "/full/" in said
    assert stored(fs) == {}


def test_a_terminal_gets_a_bar_and_a_summary(cluster, fs, tmp_path):
    plant(tmp_path, {"a": DATA, "[red]:smile:\x1b[2J": b""})
    fs.mkdir("/t/[red]:smile:\x1b[2J")
    shown = on_terminal(cluster, "cp", "-r", f"{tmp_path}/.", "crail:///t")
    assert "━" in shown
    assert "Copied 1 file, 8.6Mi at" in shown
    assert r"Error: /t/[red]:smile:\x1b[2J: Is a directory" in shown


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("file /d", 2, "must be in the store"),
        (". crail:///x", 1, "copy it with -r"),
        ("none crail:///x", 1, "none: No such file"),
        ("file crail://d/x", 1, "write crail:///d/x"),
        ("file file crail:///x", 2, "is not a directory"),
        ("file crail:///d/f/", 1, "Not a directory"),
        ("- crail:///d", 1, "standard input has no name"),
        ("-r crail:///d crail:///d/in", 1, "into itself"),
        ("-r crail:///d -", 1, "a directory cannot be copied here"),
        ("crail:///d/f no/dir", 1, "no/dir: No such file"),
        ("nosuch://x crail:///x", 1, "Protocol not known"),
        ("crail:///d/f zip://x::./file", 2, "can only be copied from"),
        ("-L --skip-links file crail:///x", 2, "give one"),
        ("--glob fil? crail:///x", 2, "end it with a slash"),
        ("--glob no* crail:///x/", 1, "nothing matches"),
        ("tar://x::./file crail:///x", 1, "not a tar file"),
        ("zip://x::./file crail:///x", 1, "not a zip file"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(cp, fs, tmp_path, arguments, code, words):
    plant(tmp_path, {"file": b"local"})
    fs.put("/d/f", b"stored")
    (said,) = cp(*arguments.split(), code=code)
    assert words in said
    assert (stored(fs), on_disk(tmp_path)) == ({"d/f": b"stored"}, {"file": b"local"})
