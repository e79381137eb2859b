"""Copies to and from a real S3 server."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs

from crail.cli.copying.backend import Entry, Kind
from crail.cli.copying.operands import parse_operand
from crail.cli.copying.remote import RemoteBucketBackend
from crail.cli.copying.s3 import S3Backend
from crail.cli.copying.store import StoreBackend
from tests.copying.trees import DATA, flipped, ids, on_disk, plant, put_tree, stored, sync_here
from tests.faults.proxy import Proxy
from tests.lab.minio import Minio
from tests.manual import examples
from tests.process.commands import start
from tests.waiting import until

LARGE = DATA * 2  # More than one part.
FILES = {"empty": b"", "a b+%20#*[x]?versionId=1": b"odd", "日本語/x": b"x", "sub/large": LARGE}

_numbers = itertools.count()


class Bucket:
    def __init__(self, minio):
        self.name, self.client = f"bucket-{next(_numbers)}", minio.client
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def put(self, objects):
        for key, body in objects.items():
            self.client.put_object(Bucket=self.name, Key=key, Body=body)

    def listing(self):
        found = self.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [each["Key"] for each in found]

    def objects(self):
        get = self.client.get_object
        return {key: get(Bucket=self.name, Key=key)["Body"].read() for key in self.listing()}

    def uploads(self, key):
        return self.client.list_multipart_uploads(Bucket=self.name, Prefix=key).get("Uploads", [])


@pytest.fixture(scope="module")
def minio():
    minio = Minio()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in minio.environment.items():
            patch.setenv(name, value)
        yield minio
    minio.close()


@pytest.fixture
def bucket(minio):
    return Bucket(minio)


def under(prefix, files):
    return {f"{prefix}/{name}": data for name, data in files.items()}


def requests_of(minio, command):
    def count():
        # The server counts a request just after its reply, so wait for a later one to show.
        earlier = minio.requests()["ListBuckets"]
        minio.client.list_buckets()
        return until(lambda: (now := minio.requests())["ListBuckets"] > earlier and now)

    before = count()
    command()
    made = count() - before
    del made["ListBuckets"]
    return made


def test_a_small_file_takes_one_request(minio, bucket, cp, fs):
    files = {f"{n % 5}/{n}": b"%d" % n for n in range(50)}
    put_tree(fs, "/out", files)
    made = requests_of(minio, lambda: cp("-r", "crail:///out", f"{bucket.url}/out"))
    assert bucket.objects() == under("out", files)
    assert made.total() <= 50 + 6, made
    fs.mkdir("/back")
    made = requests_of(minio, lambda: cp("-r", f"{bucket.url}/out/.", "crail:///back"))
    assert stored(fs, "/back") == files
    assert made.total() <= 50 + 3, made
    made = requests_of(minio, lambda: cp("crail:///out/0/0", f"{bucket.url}/one"))
    assert made == {"ListObjectsV2": 1, "PutObject": 1}
    made = requests_of(minio, lambda: cp("--glob", f"{bucket.url}/out/*/*", "crail:///flat/"))
    assert (made, len(stored(fs, "/flat"))) == ({"ListObjectsV2": 2, "GetObject": 50}, 50)


def test_a_tree_needs_no_right_to_delete(minio, bucket, cp, fs, monkeypatch):
    for name, value in minio.keys_for("s3:ListBucket", "s3:GetObject", "s3:PutObject").items():
        monkeypatch.setenv(name, value)
    put_tree(fs, "/t", {"a": b"a"})
    assert cp("-r", "crail:///t", f"{bucket.url}/t") == []
    cp("-r", "crail:///t", f"{bucket.url}/t")  # The first has finished, so this goes inside it.
    assert {key for key, data in bucket.objects().items() if data} == {"t/a", "t/t/a"}


def test_delete_keeps_a_file_that_replaced_both_an_object_and_a_prefix(minio, bucket, fs):
    class ListingAll(S3Backend):
        """MinIO leaves `a/b` out beside `a`, which Amazon's S3 does not."""

        def _objects(self, prefix):
            yield from super()._objects(prefix)
            if prefix.endswith("/t/"):
                yield "a/b", Entry(Kind.FILE, 3)

    bucket.put({"t/a/b": b"old", "t/a": b"old"})
    fs.put("/t/a", b"new")
    backend = ListingAll(s3fs.S3FileSystem(endpoint_url=minio.url), bucket.name)
    sync_here(StoreBackend(fs), "/t", backend, f"{bucket.url}/t")
    assert bucket.objects() == {"t/a": b"new"}


def test_sync_downloads_nothing_that_is_the_same(minio, bucket, sync, fs):
    put_tree(fs, "/t", FILES)
    bucket.put({"t/old/x": b"", "t/old/": b"", "t/stale": b"", "t-beside": b"stays"})
    sync("--delete", "crail:///t", f"{bucket.url}/t")
    assert bucket.objects() == under("t", FILES) | {"t-beside": b"stays"}
    made = requests_of(minio, lambda: sync("--delete", "crail:///t", f"{bucket.url}/t"))
    assert set(made) == {"ListObjectsV2", "HeadObject"}

    put_tree(fs, "/t", {"sub/large": flipped(LARGE, -1), "日本語/x": b"y"})
    before = ids(fs, "/t")
    sync(f"{bucket.url}/t/", "crail:///t")
    assert stored(fs, "/t") == FILES
    assert {name for name, id in ids(fs, "/t").items() if id == before[name]} == set([*FILES][:2])


def test_each_object_is_copied_or_named(bucket, cp, fs):
    bucket.put({"set/": b"", "set/hollow/": b"", "set/odd/": b"data", "set/a.csv": b"a"})
    (said,) = cp("-r", f"{bucket.url}/set", "crail:///set", code=1)
    assert said.startswith(f"Error: {bucket.url}/set/odd/: not copied: its name ends with a slash")
    assert (stored(fs), fs.stat("/set/hollow").is_dir) == ({"set/a.csv": b"a"}, True)

    # MinIO takes keys beneath an object's name, and then shows them in no listing.
    bucket.put({"marked": b"", "marked/part": b"1"})
    sources = f"{bucket.url}/marked", f"{bucket.url}/set/*.csv"
    (said,) = cp("-r", "--glob", *sources, "crail:///more/", code=1)
    assert "MinIO lists no keys beneath" in said
    assert stored(fs, "/more") == {"a.csv": b"a"}


def test_listings_and_removals_of_more_than_a_page(minio, bucket):
    s3 = s3fs.S3FileSystem(endpoint_url=minio.url)
    s3.pipe({f"{bucket.name}/d/many/{n}": b"x" for n in range(1010)})
    backend = S3Backend(s3, bucket.name)
    for each, root in (backend, bucket.url), (RemoteBucketBackend(s3), bucket.name):
        ((name, entry),) = each.scandir(f"{root}/d")
        assert (name, entry.kind) == ("many", Kind.DIRECTORY)
        assert len(each.scandir(f"{root}/d/many")) == 1010
    backend.remove({f"{bucket.url}/d/many": entry})
    assert bucket.listing() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_finishes_an_upload(make_cluster, bucket, monkeypatch, number):
    """The file's end spills to a second DataNode, whose pause holds the upload half done."""
    monkeypatch.setenv("CRAIL_TRANSPORT", "tcp")
    cluster = make_cluster(1, capacity="64Mi")
    spill = cluster.add_datanode(tier=1)
    cluster.connect().put("/t/large", LARGE * 4, replication=1)
    command = "cp", "-r", "crail:///t", f"{bucket.url}/t"
    spill.pause()
    with start(cluster, *command) as copy:
        (upload,) = until(lambda: bucket.uploads("t/large"))
        where = {"Bucket": bucket.name, "Key": "t/large", "UploadId": upload["UploadId"]}
        until(lambda: bucket.client.list_parts(**where).get("Parts"))
        copy.send_signal(number)
    spill.resume()
    assert bool(bucket.uploads("t/large")) == (number == signal.SIGKILL)
    assert cluster.cli(*command).returncode == 0
    assert (bucket.objects() == {"t/large": LARGE * 4}, bucket.uploads("t/large")) == (True, [])


def test_the_manuals_first_example(cluster, fs, minio, tmp_path):
    minio.client.create_bucket(Bucket="bucket")
    minio.client.put_object(Bucket="bucket", Key="train/new", Body=b"new")
    plant(tmp_path, {"data/a": b"a", "images/cat": b"cat"})
    put_tree(fs, "", {"results/1/loss.csv": b"loss", "results/log": b"", "train/old": b"old"})
    script = "tar -czf set.tar.gz images\n" + examples("copying.md", "sh")[0]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | cluster.environment | {"PATH": path}
    said = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, text=True)
    assert stored(fs, "/staged") == {"data/a": b"a", "images/cat": b"cat"}
    assert on_disk(tmp_path / "tables") == {"loss.csv": b"loss"}
    assert said == "copy\t/train/new\nremove\t/train/old\n"
    assert stored(fs, "/train") == {"old": b"old"}


def test_a_mistyped_bucket_is_understood_or_refused_with_the_cause(minio):
    assert parse_operand("S3://bucket/Key").path == "s3://bucket/Key"
    for typed, cause in {
        "s3:/bucket/key": "s3://BUCKET/KEY",
        "s3://bucket ": "'bucket ' is no bucket's name",
        "s3://key:hunter@bucket/key": "AWS_ENDPOINT_URL",
    }.items():
        with pytest.raises(ValueError, match=cause) as refused:
            parse_operand(typed)
        assert "hunter" not in str(refused.value)


def test_other_uploads_of_the_key_are_left_alone(bucket, cp, fs):
    where = {"Bucket": bucket.name, "Key": "large"}
    theirs = [bucket.client.create_multipart_upload(**where)["UploadId"] for _ in range(2)]
    bucket.client.upload_part(**where, UploadId=theirs[0], PartNumber=1, Body=b"theirs")
    fs.put("/large", LARGE)
    cp("crail:///large", f"{bucket.url}/large")
    assert {each["UploadId"] for each in bucket.uploads("large")} == set(theirs)


def test_the_same_command_finishes_after_a_refused_key(bucket, cp, fs):
    too_long = "/".join(["x" * 250] * 5)
    put_tree(fs, "/t", {"good": b"good", too_long: b""})
    (said,) = cp("-r", "crail:///t", f"{bucket.url}/t", code=1)
    assert too_long in said
    fs.rename(f"/t/{too_long}", "/t/short")
    cp("-r", "crail:///t", f"{bucket.url}/t")
    assert bucket.objects() == {"t/good": b"good", "t/short": b""}


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_broken_download_goes_on_in_the_same_version_only(minio, bucket, is_replaced):
    bucket.put({"large": LARGE * 3})
    with Proxy(("127.0.0.1", minio.port)) as proxy:
        s3 = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{proxy.address.port}")
        chunks = S3Backend(s3, bucket.name).read(f"{bucket.url}/large")
        first = next(chunks)
        proxy.cut()
        if is_replaced:
            bucket.put({"large": flipped(LARGE * 3, -1)})
            with pytest.raises(OSError, match="it changed while it was read"):
                list(chunks)
        else:
            assert first + b"".join(chunks) == LARGE * 3


@pytest.mark.parametrize(
    ("arguments", "secret", "words"),
    [
        ("{url}/none crail:///t", None, "No such file"),
        ("crail:///t s3://mistyped/t", None, "bucket does not exist"),
        ("{url} crail:///t", "wrong-secret", "signature"),
    ],
)
def test_a_mistake_gives_one_line(bucket, sync, fs, monkeypatch, arguments, secret, words):
    put_tree(fs, "/t", {"a": b"a", "b": b"b"})
    if secret:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    (said,) = sync("--delete", *arguments.format(url=bucket.url).split(), code=1)
    assert words in said
    assert fs.listdir("/t") == ["a", "b"]


def test_a_missing_s3fs_names_the_extra(cluster, minio, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    program = "import sys; sys.modules['s3fs'] = None; from crail.cli import main; main()"
    command = [sys.executable, "-c", program, "cp", "s3://bucket/key", "crail:///"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stderr == "Error: S3 support needs s3fs: pip install '.[s3]' in Crail's checkout\n"
