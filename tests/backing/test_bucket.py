"""The bucket layer alone, on MinIO, a directory and another fsspec file system."""

import errno
import io
import math
import os
import random
import secrets
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from crail.backing.bucket import Changed, Unreadable
from crail.backing.credentials import Redactor
from crail.backing.retries import Unavailable
from crail.backing.s3 import PART
from crail.backing.urls import open_bucket
from crail.wire.urls import clean_url
from tests.backing.proxy import Proxy
from tests.waiting import until

LARGE = random.Random(0).randbytes(2 * PART + 5)


class Guard:
    def __init__(self, seconds=10, before_commit=lambda: None):
        self.seconds, self.before_commit = seconds, before_commit

    def beginning(self, others):
        self.others = others

    def begun(self, upload):
        self.upload = upload

    def permit(self):
        self.before_commit()
        return time.monotonic() + self.seconds


def write(bucket, key, data, expected=None, guard=None):
    return bucket.write(key, len(data), io.BytesIO(data).read, expected, guard or Guard())


def content(bucket, key):
    found = bucket.head(key)
    return found and bucket.read(key, found.version, 0, found.size)


def keys(bucket, **where):
    return [each.key for page in bucket.pages(**where) for each in page]


@pytest.fixture
def relay(minio, monkeypatch):
    proxy = Proxy(minio)
    for name, value in proxy.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    yield proxy
    proxy.close()


@pytest.fixture
def name(minio):
    minio.client.create_bucket(Bucket=(name := f"layer-{secrets.token_hex(4)}"))
    return name


@pytest.fixture
def s3(relay, name):
    return open_bucket(f"s3://{name}/top")


@pytest.fixture(params=["s3", "file", "memory"])
def any_bucket(request, tmp_path):
    if request.param == "memory":
        fsspec.filesystem("memory").mkdir(str(tmp_path))
    if request.param == "s3":
        return request.getfixturevalue("s3")
    return open_bucket(f"{request.param}://{tmp_path}")


def uploads(minio, name):
    return [
        e["UploadId"]
        for e in minio.client.list_multipart_uploads(Bucket=name, Prefix="top/k").get("Uploads", ())
    ]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (" S3://bucket/Images/ \n", "s3://bucket/Images"),
        ("s3a://bucket/", "s3://bucket"),
        ("s3://bucket/a b/me@home", "s3://bucket/a b/me@home"),
        ("/data//set/", "file:///data/set"),
        ("file://localhost/data", "file:///data"),
        ("sftp://me:pa/ss@word@host:22/data/", "sftp://host:22/data"),
        ("https://host:8443/a@b?sig=secret", "https://host:8443/a@b"),
        ("abfs://container@account.example/x", "abfs://container@account.example/x"),
        ("zip://in::ftp://me:secret@host/a.zip", "zip://in::ftp://host/a.zip"),
    ],
)
def test_a_url_has_one_clean_spelling(typed, clean):
    assert clean_url(typed) == clean == clean_url(clean)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("bucket/images", "scheme"),
        ("s3:/bucket", "scheme"),
        ("s3:///images", "no bucket's name"),
        ("s3://key:hunter/2@bucket", "AWS_ACCESS_KEY_ID"),
        ("s3://bucket/x?X-Amz-Signature=hunter", "query"),
        ("s3://minio:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://bucket/*", "pattern"),
        ("file://data", "absolute"),
        ("s4://me:hunter@bucket", "knows no s4://"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_secret(typed, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        open_bucket(typed)
    assert "hunter" not in str(caught.value)


def test_no_url_crashes_the_parser_or_keeps_its_password():
    rng = random.Random(1)
    pieces = ["/", ":", "@", "?", "=", "a", "1", " ", "[", "%", "é", "*", "."]
    for _ in range(3000):
        before, after = ("".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(2))
        scheme = rng.choice(["s3", "ftp", "HTTP"])
        try:
            shown = clean_url(f"{scheme}://me:x{before}hunter@host/{after}")
        except ValueError as error:
            shown = str(error)
        assert "hunter" not in shown


def test_a_message_loses_its_credentials(monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "from-the-variable\n")
    message = (
        "GET https://me:pw@host/key?X-Amz-Signature=abc123&b=c failed\nwith from-the-variable, "
        "from/the-url and b'AWS4 Credential=AKIA1/2026, Signature=def456'"
    )
    assert Redactor(["from%2Fthe-url"]).describe(ValueError(message)) == (
        "GET https://host/key failed with ***, *** and b'AWS4 Credential=***, Signature=***'"
    )


def test_keys_are_listed_in_order_and_in_pages(any_bucket, monkeypatch):
    monkeypatch.setattr("crail.backing.s3.PAGE", 3)
    monkeypatch.setattr("crail.backing.hierarchy.PAGE", 3)
    names = sorted(["a.b", "a/b", "a/c/d", "a0", "b +%20?#[*]", "z", "é"])
    versions = [write(any_bucket, key, key.encode()) for key in names]
    pages = list(any_bucket.pages())
    assert [len(page) for page in pages] == [3, 3, 1]
    assert [(e.key, e.version) for page in pages for e in page] == [
        *zip(names, versions, strict=True)
    ]
    assert keys(any_bucket, after="a/b") == names[2:]
    assert keys(any_bucket, prefix="a/") == ["a/b", "a/c/d"]
    assert any_bucket.head("a") is None


def test_a_read_gives_one_version_or_none(any_bucket):
    version = write(any_bucket, "k", LARGE)
    offsets = range(0, len(LARGE) - 1000, 500_000)
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda at: any_bucket.read("k", version, at, 1000), offsets))
    assert found == [LARGE[at : at + 1000] for at in offsets]
    newer = write(any_bucket, "k", b"other", version)
    with pytest.raises(Changed):
        any_bucket.read("k", version, 0, 5)
    any_bucket.delete("k", newer, Guard())
    with pytest.raises(Changed):
        any_bucket.read("k", newer, 0, 5)


@pytest.mark.parametrize("data", [b"", LARGE], ids=["empty", "large"])
def test_no_change_touches_a_version_that_it_did_not_name(any_bucket, data):
    old = write(any_bucket, "k", b"old")
    theirs = write(any_bucket, "k", b"theirs", old)
    for key, expected in (("k", None), ("k", old), ("gone", old)):
        with pytest.raises(Changed):
            write(any_bucket, key, data, expected)
    with pytest.raises(Changed):
        any_bucket.delete("k", old, Guard())
    any_bucket.delete("gone", old, Guard())
    at_the_last_moment = Guard(before_commit=lambda: write(any_bucket, "k", b"latest!", theirs))
    with pytest.raises(Changed):
        write(any_bucket, "k", data, theirs, at_the_last_moment)
    assert (keys(any_bucket), content(any_bucket, "k")) == (["k"], b"latest!")


def test_a_file_takes_the_place_of_a_directory_and_is_not_its_marker(any_bucket):
    any_bucket.delete("a/b/c", write(any_bucket, "a/b/c", b"old"), Guard())
    write(any_bucket, "a", b"")
    assert (keys(any_bucket), any_bucket.head("a/")) == (["a"], None)


def test_throttling_errors_and_broken_connections_are_outlasted(relay, name):
    troubles = []
    bucket = open_bucket(f"s3://{name}", on_trouble=troubles.append)
    for action in ((503, "SlowDown"), (500, "InternalError"), "drop"):
        for operation in ("part", "complete", "list", "get"):
            relay.inject(action, operation)
    relay.inject("cut", "get", times=3)
    write(bucket, "k", LARGE)
    assert (keys(bucket), content(bucket, "k")) == (["k"], LARGE)
    assert "SlowDown" in "".join(filter(None, troubles))
    assert troubles[-1] is None


def test_an_outage_is_retried_ever_more_slowly_and_then_named(relay, name):
    bucket = open_bucket(f"s3://{name}", patience=0.7)
    relay.inject("drop", "put", times=math.inf)
    with pytest.raises(Unavailable) as caught:
        write(bucket, "k", b"data")
    assert relay.count("head") <= 7
    assert "X-Amz" not in "".join(traceback.format_exception(caught.value))


def test_a_service_without_conditions_is_still_looked_at_first(s3, relay):
    relay.inject((501, "NotImplemented"), "put")
    write(s3, "k", b"first")
    with pytest.raises(Changed):
        write(s3, "k", b"second")
    assert content(s3, "k") == b"first"


def test_the_service_refuses_a_change_that_arrives_after_its_permit(s3, relay):
    version = write(s3, "old", b"kept")
    held = relay.inject("hold", "put", "delete", times=2)
    guard = Guard(seconds=1)
    with ThreadPoolExecutor() as pool:
        late = [pool.submit(write, s3, "new", b"late", None, guard)]
        late.append(pool.submit(s3.delete, "old", version, guard))
        until(lambda: held.times == 0)
        expired = time.monotonic() + 1.1
        guard.before_commit = lambda: 1 / 0
        until(lambda: time.monotonic() > expired)
        held.release.set()
    assert held.statuses == [403, 403]
    assert [type(each.exception()) for each in late] == [ZeroDivisionError] * 2
    assert keys(s3) == ["old"]


def test_an_upload_leaves_nothing_behind_and_spares_those_of_others(s3, relay, minio, name):
    theirs = minio.client.create_multipart_upload(Bucket=name, Key="top/k")["UploadId"]
    relay.inject("lose", "begin")
    relay.inject((403, "AccessDenied"), "part")
    with pytest.raises(PermissionError, match="upload_part"):
        write(s3, "k", LARGE)
    assert (uploads(minio, name), keys(s3)) == ([theirs], [])


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("AWS_ACCESS_KEY_ID", "no such key"), ("AWS_SECRET_ACCESS_KEY", "secret key is wrong")],
)
def test_wrong_keys_are_named_but_not_shown(relay, name, monkeypatch, variable, cause):
    monkeypatch.setenv(variable, wrong := secrets.token_hex(8))
    with pytest.raises(PermissionError, match=cause) as caught:
        open_bucket(f"s3://{name}").check()
    assert wrong not in "".join(traceback.format_exception(caught.value))


def test_keys_may_end_in_a_line_break(relay, name, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", os.environ["AWS_ACCESS_KEY_ID"] + "\n")
    assert keys(open_bucket(f"s3://{name}")) == []


@pytest.mark.parametrize("url", ["s3://missing/x", "file:///missing/x", "memory://missing/x"])
def test_a_missing_bucket_is_an_error_and_not_an_empty_one(relay, url):
    with pytest.raises(OSError, match="no such") as caught:
        keys(open_bucket(url))
    assert caught.value.errno == errno.ENXIO


def test_a_directory_follows_links_but_not_in_circles(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").write_bytes(b"x")
    (tmp_path / "d/up").symlink_to("..")
    (tmp_path / "same").symlink_to("d")
    os.mkfifo(tmp_path / "pipe")
    assert keys(open_bucket(str(tmp_path))) == ["d/f", "same/f"]


def test_write_back_changes_nothing_through_a_link_to_a_directory(tmp_path):
    for name in "top", "elsewhere":
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/f").write_bytes(b"precious")
    (tmp_path / "top/link").symlink_to("../elsewhere")
    bucket = open_bucket(str(tmp_path / "top"), write_back=True)
    ((listed,),) = bucket.pages()
    assert (listed.key, type(listed)) == ("link", Unreadable)
    version = bucket.head("link/f").version
    with pytest.raises(PermissionError, match="symbolic link"):
        bucket.delete("link/f", version, Guard())
    with pytest.raises(PermissionError, match="symbolic link"):
        write(bucket, "link/f", b"other", version)
    assert (tmp_path / "elsewhere/f").read_bytes() == b"precious"


def test_a_directory_that_may_not_be_opened_holds_up_no_other_key():
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        Path(top, "lost+found").mkdir(mode=0)
        Path(top, "z").touch()
        bucket, user = open_bucket(top), os.geteuid()
        os.seteuid(user or 65534)  # Root may open anything.
        try:
            (page,) = bucket.pages()
        finally:
            os.seteuid(user)
    assert [(it.key, type(it) is Unreadable) for it in page] == [("lost+found", True), ("z", False)]
