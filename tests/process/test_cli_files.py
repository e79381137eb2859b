"""`crail ls`, `mv`, `rm` and the other commands on files, run as a user runs them."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from crail.cli import main
from tests.cluster import Cluster, run_cli
from tests.data import noise
from tests.process.commands import emptied, on_terminal, start

DATA = noise(300_000)
STEERING = "\x1b[2J\x1b]0;title\x07[bold red]a\nb\u202e"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(block_size="64Ki") as cluster:
        yield cluster


@pytest.fixture
def fs(cluster):
    fs = emptied(cluster)
    fs.put("/d/big", DATA, replication=2)
    fs.put_many({"/d/sub/x": b"x", "/d/sub/deep/y": b"yy"})
    return fs


@pytest.fixture
def crail(cluster, fs):
    def run(*arguments, **options):
        done = cluster.cli(*arguments, **options)
        assert (done.returncode, len(done.stderr)) == (0, 0), done.stderr
        return done.stdout

    return run


def test_ls(crail, fs):
    assert crail("ls", "/d") == "big\nsub\n"
    assert crail("ls", "-R", "/d/sub", "/d/big").split() == [
        "/d/sub/deep",
        "/d/sub/deep/y",
        "/d/sub/x",
        "/d/big",
    ]
    rows = [line.split("\t") for line in crail("ls", "-l", "/d").splitlines()]
    assert [row[:3] + row[4:] for row in rows] == [
        ["file", "300000", "2", "big"],
        ["directory", "0", "2", "sub"],
    ]
    assert json.loads(crail("ls", "--json")) == [{"path": "/d", **fs.stat("/d")._asdict()}]


def test_cat_takes_every_spelling_of_a_path(crail, fs, cluster):
    name = "a b%20#*?[x] 日本語 می\u200cشود"
    fs.put(f"/d/{name}", DATA)
    starts = "/d", "d", "//d//", "/d/sub/../.", "crail:///d", "CRAIL:///d", "crail:/d"
    paths = [f"{each}/{name}" for each in (*starts, f"{cluster.url}/d")]
    assert crail("cat", *paths, text=False) == DATA * len(paths)
    assert name in crail("ls", "/d/").splitlines()


def test_stat_tells_a_block_that_needs_no_location_from_one_that_does(crail, fs):
    with fs.open("/d/sparse", "wb") as file:
        file.write(b"start")
        file.truncate(1 << 30)
    blocks = json.loads(crail("stat", "--json", "/d/sparse"))["blocks"]
    assert [(b["inline"], len(b["locations"]) > 0) for b in blocks] == [
        (False, True),
        (True, False),
    ]


def test_stat_and_du(crail):
    found = json.loads(crail("stat", "--json", "/d/big"))
    assert (found["size"], found["replication"], len(found["blocks"])) == (len(DATA), 2, 5)
    assert "host0 (5 blocks), host1 (5 blocks)" in crail("stat", "/d/big")
    assert crail("du", "-d", "1", "/d") == "300003\t600006\t3\t/d\n3\t6\t2\t/d/sub\n"
    assert json.loads(crail("du", "--json", "/d/big")) == [
        {"path": "/d/big", "size": 300_000, "size_with_copies": 600_000, "files": 1}
    ]


def test_mkdir_mv_and_rm(crail, fs, cluster):
    crail("mkdir", "-p", "--replication", "2", "/a/b")
    assert fs.stat("/a/b").replication == 2
    crail("mv", "/d/big", "/d/sub", "/a/b")
    crail("mv", "/a/b/big", "/made/")
    crail("mv", "/made", "/named/")
    crail("mv", "/named/big", "/renamed")
    assert (fs.get("/renamed"), fs.listdir("/a/b")) == (DATA, ["sub"])
    done = cluster.cli("rm", "/missing", "/a", "/renamed")
    assert (done.returncode, done.stderr.splitlines()) == (
        1,
        ["Error: /missing: No such file or directory", "Error: /a: Directory not empty"],
    )
    crail("rm", "-rf", "/missing", "/a", "/named")
    assert fs.listdir("/") == ["d"]


def test_names_are_shown_and_never_obeyed(crail, fs, cluster):
    fs.put(f"/d/{STEERING}", b"")
    shown = r"\x1b[2J\x1b]0;title\x07[bold red]a\nb\u202e"
    assert crail("ls", "/d").splitlines() == [shown, "big", "sub"]
    heading, first, big, sub = on_terminal(cluster, "ls", "/d").splitlines()
    assert "SIZE" in heading
    assert first.endswith(shown)
    assert (big.split()[0], sub.split()[-1]) == ("293Ki", "sub/")
    assert json.loads(crail("ls", "--json", "/d"))[0]["path"] == f"/d/{STEERING}"


def test_a_name_that_the_locale_cannot_spell_is_escaped(cluster, fs):
    fs.mkdir("/café")
    done = run_cli("ls", environment=cluster.environment | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, "caf\\xe9\nd\n")


def test_the_manual_gives_exactly_the_keys_of_json_output(cluster, fs):
    def keys(value):
        if isinstance(value, dict):
            return set(value).union(*map(keys, value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    for command, *arguments in (
        ["ls"],
        ["stat", "/d/big"],
        ["du"],
        ["status"],
        ["doctor"],
        ["bench", "--size", "64Ki", "--seconds", "0.001"],
    ):
        (row,) = re.findall(rf"^\| `{command} --json` \|(.*)", page, re.M)
        printed = json.loads(cluster.cli(command, "--json", *arguments).stdout)
        assert keys(printed) == set(re.findall(r"`(\w+)`", row)), command


def test_status_and_fsck(crail, cluster):
    rows = [line.split() for line in crail("status").splitlines()[4:]]
    assert [row[1:5] for row in rows] == [[f"data{n}", "live", f"host{n}", "0"] for n in (0, 1)]
    assert all("tcp" in row[5] and row[7] == "64Mi" and row[8].endswith("%") for row in rows)
    assert "░" in on_terminal(cluster, "status")
    found = json.loads(crail("status", "--json"))
    assert (found["files"], found["under_replicated"], found["missing"]) == (3, 0, 0)
    assert {"id", "location", "state", "capacity", "used"} <= set(found["datanodes"][0])
    assert json.loads(crail("fsck", "--verify", "--json")) == {"files": 3, "problems": []}


def test_bench_moves_real_bytes_and_leaves_nothing(crail, fs):
    found = json.loads(crail("bench", "--size", "1.5MiB", "--seconds", "0.02", "--json"))
    calls = {result["name"]: result["calls"] for result in found["results"]}
    large = (calls["write"] * found["replication"] + calls["read"]) * (3 << 19)
    assert sum(found["moved"].values()) == large + calls["random read 4Ki"] * 4096
    assert "get_many 1Ki" in crail("bench", "--seconds", "0.001")
    assert fs.listdir("/") == ["d"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["cat", "/d"], 1, "/d: Is a directory"),
        (["stat", f"/{STEERING}"], 1, r"/\x1b[2J"),
        (["ls", "crail://d/sub"], 1, "write crail:///d/sub for a path"),
        (["ls", "/.."], 1, "leads out of the store's root"),
        (["ls", "other://d"], 1, "is not in the store"),
        (["rm", "-r", ""], 1, "the path is empty"),
        (["rm", "-r", "/"], 1, "the root cannot be removed"),
        (["mkdir", os.fsdecode(b"/caf\xe9")], 1, "not UTF-8"),
        (["mkdir", "/" + "n" * 256], 1, "a name may have 255 bytes"),
        (["mkdir", " /a"], 2, "' /a' begins with white space"),
        (["cp", "crail:///d/big", " S3://bucket/key"], 2, "begins with white space"),
        (["mkdir", "--ttl", "nan", "/a"], 2, "'nan' is not from"),
        (["mv", "/d", "/d/sub"], 1, "cannot move into itself"),
        (["mv", "/d/big", "/d/sub/x", "/none"], 2, "/none is not a directory"),
        (["mv", "/d/sub/x", "/x", "/d"], 2, "would both become /d/x"),
        (["drain", "nobody"], 1, "nobody"),
        (["bench", "--size", "lots"], 2, "'lots' is not a size"),
        (["local", "--capacity", "512"], 2, "is not from 1Mi"),
        (["stat", "/d", STEERING], 2, r"extra argument (\x1b[2J"),
        (["--colour"], 2, "No such option"),
        (["lss"], 2, "No such command"),
    ],
    ids=lambda value: ascii(" ".join(value)[:20]) if isinstance(value, list) else "",
)
def test_bad_input_gives_one_line(cluster, fs, arguments, code, words):
    done = CliRunner(env=cluster.environment).invoke(main, arguments, catch_exceptions=False)
    assert (done.exit_code, done.stdout) == (code, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: ")
    assert line.isprintable()
    assert words in line
    assert [path for path, _ in fs.walk("/")][:2] == ["/d", "/d/big"]


def test_how_the_cluster_is_named(cluster, fs):
    def ls(**variables):
        done = run_cli("--timeout", "0.5", "ls", environment=variables)
        return done.returncode, done.stdout + done.stderr

    address = cluster.url.removeprefix("crail://")
    assert ls(CRAIL_URL=f"{address}/", CRAIL_TOKEN=f"{cluster.token}\n") == (0, "d\n")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        nobody = f"127.0.0.1:{silent.getsockname()[1]}"
        for variables, code, words in [
            ({}, 1, "set CRAIL_URL"),
            ({"CRAIL_URL": "crail:///d"}, 1, "write crail://HOST"),
            ({"CRAIL_URL": address}, 4, "set CRAIL_TOKEN"),
            ({"CRAIL_URL": address, "CRAIL_TOKEN": "wrong"}, 4, "token"),
            ({"CRAIL_URL": nobody, "CRAIL_TOKEN": "any"}, 3, nobody),
        ]:
            found, said = ls(**variables)
            assert (found, said.count("\n")) == (code, 1), said
            assert words in said


def test_output_that_cannot_be_written(cluster, fs):
    def run(output, *arguments):
        with start(cluster, *arguments, stdout=output, stderr=subprocess.PIPE) as process:
            return process.wait(60), process.stderr.read()

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed, open("/dev/full", "wb") as full:
        assert run(closed, "cat", "/d/big") == (141, b"")
        assert run(full, "ls") == (1, b"Error: No space left on device\n")


def test_completion(cluster, fs):
    fs.put("/d/s$(date)", b"")

    def complete(*words):
        asked = {"COMP_WORDS": " ".join(["crail", *words]), "COMP_CWORD": str(len(words))}
        variables = cluster.environment | asked | {"_CRAIL_COMPLETE": "bash_complete"}
        return run_cli(environment=variables).stdout.split()

    assert complete("sta") == ["plain,stat", "plain,status"]
    assert complete("ls", "/d/s") == ["plain,/d/sub/"]
    assert complete("cp", "crail", ":", "///d/b") == ["plain,///d/big"]
    assert complete("cp", "/d/b") == ["file,/d/b"]


def test_a_simple_command_loads_nothing_heavy(cluster, fs):
    done = run_cli("ls", environment=cluster.environment | {"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"rich", "fsspec", "numpy", "h5py", "uvloop", "prometheus_client"}
