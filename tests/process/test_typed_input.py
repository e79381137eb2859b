"""Input as people type it, by each way in: the same result as the clean form, or its cause."""

import socket
from pathlib import PurePosixPath

import fsspec
import pytest
from click.testing import CliRunner

import crail
from crail.cli import main

WAYS = ["python", "environment", "fsspec", "cli"]
NAMES = ["a b ", "50%", "%20", "#1", "*", "q?", "[x]", "...", ".x", "日本語", "é", "e\u0301", "שם"]


@pytest.fixture(autouse=True)
def _named_by_the_environment(calm_cluster, monkeypatch):
    for name, value in calm_cluster.environment.items():
        monkeypatch.setenv(name, value)


def cli(*arguments, **variables):
    done = CliRunner(env=variables).invoke(main, arguments, catch_exceptions=False)
    if done.exit_code:
        raise ValueError(done.stderr)
    return done.stdout_bytes


def read(way, path, **options):
    variables = {f"CRAIL_{name.upper()}": value for name, value in options.items()}
    if way == "cli":
        return cli("cat", str(path), **variables)
    if way == "fsspec":
        return fsspec.filesystem("crail", **options).cat(path)
    with pytest.MonkeyPatch.context() as patch:
        if way == "environment":
            for name, value in variables.items():
                patch.setenv(name, value)
        with crail.connect(**options if way == "python" else {}) as fs:
            return fs.get(path)


@pytest.fixture
def file(calm_cluster, home):
    calm_cluster.connect().put(f"{home}/f", b"found")
    return f"{home}/f"


@pytest.mark.parametrize("way", WAYS)
def test_urls_and_tokens(calm_cluster, file, way):
    url, token = calm_cluster.url, calm_cluster.token
    for typed in url.removeprefix("crail://"), f" {url}/", url.upper(), f"{url}, {url}/\n":
        assert read(way, file, url=typed) == b"found"
    for typed in f"{token}\n", f"{token}\r\n", f"\N{BYTE ORDER MARK}{token}\r\n\r\n":
        assert read(way, file, token=typed) == b"found"
    assert read(way, file, transport="TCP\n") == b"found"
    for typed in "crail://dir/file", "crail:///dir", "crail:/host", "9060", "http://host", "[::1":
        with pytest.raises(ValueError, match="write crail://HOST"):
            read(way, file, url=typed)


def test_ipv6(make_cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    cluster, data = make_cluster(1, "4Mi", host="[::1]"), bytes(100_000)
    cluster.connect(transport="tcp").put("/f", data)
    options = {"token": cluster.token, "transport": "tcp"}
    for way in WAYS:
        assert read(way, "/f", url=cluster.url.removeprefix("crail://"), **options) == data
    assert read("cli", f"{cluster.url}/f", **options) == data
    with pytest.raises(ValueError, match="with all its zeros"):
        fsspec.open(f"{cluster.url}/f", **options)
    url = fsspec.filesystem("crail", url=cluster.url, **options).unstrip_protocol("/f")
    with fsspec.open(url, **options) as opened:
        assert opened.read() == opened.fs.cat(url) == data


def test_a_name_that_fsspec_cuts_in_two_is_not_taken_for_its_first_half(file):
    with pytest.raises(ValueError, match="cuts a URL at '::'"):
        fsspec.open(f"crail://{file}::part-1", "wb").open().close()
    assert read("fsspec", file) == b"found"


@pytest.mark.parametrize("way", ["python", "fsspec", "cli"])
def test_paths(calm_cluster, home, way):
    calm_cluster.connect().put_many({f"{home}/{name}": name.encode() for name in NAMES})
    for name in NAMES:
        assert read(way, f"{home}/{name}") == name.encode()
    for start in home[1:], f"/{home}//", f".{home}/.", f"{home}/none/..":
        assert read(way, f"{start}/a b ") == read(way, PurePosixPath(start, "a b /")) == b"a b "
    for typed, cause in [
        ("/..", "leads out of the store's root"),
        ("/caf\udce9", "not UTF-8"),
        ("s3://bucket/key", "URL"),
        ("crail://dir/file", "is a URL" if way == "python" else "write crail:///dir"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(way, typed)


@pytest.mark.parametrize("typed", ["CRAIL:///f", PurePosixPath("crail:///f")])
def test_a_url_never_becomes_a_directory_named_after_its_scheme(calm_cluster, typed):
    with pytest.raises(ValueError, match="is a URL"):
        calm_cluster.connect().put(typed, b"")


@pytest.mark.parametrize(
    ("typed", "size"),
    [("4Ki", 4096), ("4KiB", 4096), ("4k", 4000), ("1.5Ki", 1536), ("4096", 4096), (4096, 4096)],
)
def test_sizes_of_splits(calm_cluster, home, typed, size):
    fs = calm_cluster.connect()
    fs.put(f"{home}/f", bytes(5000))
    fs.create_splits(home, f"{home}/f", typed)
    assert next(fs.splits(home)).size == size
    fs.remove_splits(home)


def test_a_datanode_takes_its_size_token_and_location_as_typed(make_cluster):
    cluster = make_cluster(0)
    typed = {
        "CRAIL_TOKEN": f"\N{BYTE ORDER MARK}{cluster.token}\r\n",
        "CRAIL_URL": f"{cluster.url}/",
    }
    member = cluster.add_datanode(environment=typed, capacity="1.5 MB", location="here\n").status
    assert (member.capacity, member.location) == (1_500_000 // 4096 * 4096, "here")


@pytest.mark.parametrize("options", [{"token": b"x"}, {"location": 3}, {"url": 9060}])
def test_an_argument_of_the_wrong_type_is_named(options):
    with pytest.raises(TypeError, match=f"the {next(iter(options))} is a str"):
        crail.connect(**options)
