"""Every way to change a directory under write-back, and conflicts. All share one bucket."""

import errno
import json
import os
import subprocess

import pytest

from tests.backing.buckets import S3Bucket
from tests.backing.places import Place
from tests.cluster import Cluster
from tests.data import KIB, MIB, noise, raises_errno
from tests.mount.mounts import Mounted
from tests.waiting import until


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, capacity="36Mi", block_size="64Ki", lease_time=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def place(cluster, minio):
    return Place(cluster, S3Bucket(minio), refresh=0.3)


@pytest.fixture
def fs(place):
    return place.fs


def test_a_closed_file_reaches_the_bucket_unasked(place, fs):
    fs.put(place / "unasked/a b+é", b"small")
    with fs.open(place / "unasked/open", "wb") as file:
        file.write(noise(MIB))
        until(lambda: place.objects("unasked/") == {"a b+é": b"small"})
    until(lambda: place.objects("unasked/").get("open") == noise(MIB))
    until(lambda: fs.usage(place / "unasked").dirty == 0)


def test_persist_returns_once_the_bucket_has_every_kind_of_file(place, fs):
    files = {"empty": b"", "blocks": noise(MIB + 1), "parts": noise(8 * MIB + 1)}
    files |= {f"many/{number}": noise(number) for number in range(40)}
    fs.put_many({place / f"kinds/{name}": data for name, data in files.items()})
    with fs.open(place / "kinds/sparse", "w+b") as file:
        file.seek(MIB)
        file.write(b"end")
    assert place.persisted("kinds") == files | {"sparse": bytes(MIB) + b"end"}
    assert (fs.usage(place.path).dirty, place.status.dirty_files) == (0, 0)
    fs.remove(place / "kinds/parts")
    fs.persist(place / "kinds/parts")
    assert place.bucket.get("kinds/parts") is None


def test_files_are_fetched_whole_before_a_change_is_published(place, fs):
    old = noise(3 * MIB + 7)
    place.given({f"absent/{name}": old for name in ("appended", "patched", "cut", "replaced")})
    with fs.open(place / "absent/appended", "ab") as file:
        file.write(b"more")
    with fs.open(place / "absent/patched", "r+b") as file:
        file.seek(MIB + 5)
        file.write(b"patch")
    with fs.open(place / "absent/cut", "r+b") as file:
        file.truncate(2 * MIB + 3)
    fs.put(place / "absent/replaced", b"new")
    expected = {
        "appended": old + b"more",
        "patched": old[: MIB + 5] + b"patch" + old[MIB + 10 :],
        "cut": old[: 2 * MIB + 3],
        "replaced": b"new",
    }
    assert fs.usage(place / "absent").resident == sum(map(len, expected.values()))
    assert place.persisted("absent") == expected


@pytest.mark.parametrize(("changes", "blocks"), [(2, 22), (262, 290)], ids=["once", "in pages"])
def test_a_file_is_evicted_between_its_change_and_its_close(place, fs, changes, blocks):
    def is_freed():
        fs.free(place / key)
        return fs.usage(place / key).resident == 0

    expected, key = bytearray(noise(64 * KIB) * blocks), f"evicted/{blocks}"
    place.given({key: bytes(expected)})
    with fs.open(place / key, "r+b") as file:
        for block in (n for n in range(1, changes + 1) if n % 100):
            file.seek(offset := block * 64 * KIB + 5)
            file.write(b"!")
            expected[offset] = ord("!")
        file.flush()
        until(is_freed, what="the last blocks that were fetched ahead")
    assert fs.usage(place / key).resident == len(expected)
    fs.persist(place / key)
    assert place.bucket.get(key) == expected


def test_what_does_not_fit_the_store_is_neither_changed_nor_renamed(place, fs):
    place.given({"huge/object": bytes(73 * MIB)})

    def append():
        with fs.open(place / "huge/object", "ab") as file:
            file.write(b"more")

    for change in (
        append,
        lambda: fs.rename(place / "huge/object", place / "made/for it"),
        lambda: fs.rename(place / "huge", "/moved out"),
    ):
        with raises_errno(errno.ENOSPC, "must be fetched"):
            change()
    assert (fs.stat(place / "huge/object").size, fs.exists(place / "made")) == (73 * MIB, False)
    assert fs.usage(place / "huge").dirty == 0
    fs.remove(place / "huge", recursive=True)


def test_a_tree_is_renamed_within_the_directory(place, fs):
    tree = {f"{number % 7}/{number}": noise(100, number) for number in range(40)}
    place.given({f"within/old/{name}": data for name, data in tree.items()})
    fs.rename(place / "within/old", place / "within/new")
    fs.put(place / "within/old/0/0", b"in its place")
    expected = {f"new/{name}": data for name, data in tree.items()} | {"old/0/0": b"in its place"}
    assert place.persisted("within") == expected
    fs.remove(place / "within", recursive=True)
    assert place.persisted("within") == {}


def test_an_object_keeps_its_metadata_when_it_is_renamed_or_changed(place, fs, minio):
    metadata = {"ContentType": "text/csv", "CacheControl": "no-cache", "Metadata": {"by": "me"}}
    for name, size in ("small", 10), ("large", 8 * MIB + 1):
        key = f"metadata/{name}"
        minio.client.put_object(Bucket=place.bucket.name, Key=key, Body=bytes(size), **metadata)
    until(lambda: fs.exists(place / key))
    fs.rename(place / "metadata/large", place / "metadata/renamed")
    with fs.open(place / "metadata/small", "ab") as file:
        file.write(b"more")
    fs.persist(place / "metadata")
    for name in "small", "renamed":
        found = minio.client.head_object(Bucket=place.bucket.name, Key=f"metadata/{name}")
        assert {each: found.get(each) for each in metadata} == metadata


def test_files_swap_names_and_a_file_becomes_a_directory(place, fs):
    place.given({f"swap/{name}": noise(300 * KIB, name) for name in "abc"})
    for old, new in ("a", "t"), ("b", "a"), ("t", "b"), ("c", "t"), ("t", "c/inside"):
        fs.rename(place / f"swap/{old}", place / f"swap/{new}")
    sources = {"a": "b", "b": "a", "c/inside": "c"}
    assert place.persisted("swap") == {new: noise(300 * KIB, old) for new, old in sources.items()}


def test_a_tree_moves_in_over_another_and_one_moves_out(place, fs):
    place.given({"moves/latest/stale": b"1", "moves/latest/both": b"2", "moves/away/x": noise(MIB)})
    place.bucket.put("moves/away/", b"")
    fs.mkdir("/staging", ttl=0.5)
    fs.put_many({"/staging/both": b"new", "/staging/deep/er": noise(MIB)})
    fs.rename("/staging", place / "moves/latest", replace=True)
    fs.rename(place / "moves/away", "/away")
    assert place.persisted("moves") == {"latest/both": b"new", "latest/deep/er": noise(MIB)}
    assert fs.stat(place / "moves/latest/both").expires is None
    assert (fs.get("/away/x"), fs.usage("/away").stored) == (noise(MIB), 2 * MIB)


def test_the_mount_writes_back_with_its_temporary_names_and_links(cluster, place):
    place.given({"mounted/notes": b"one\ntwo\n", "mounted/gone": b"x"})
    script = "sed -i s/two/2/ notes; echo 3 >> notes; ln -s notes link; mv gone went; cp notes c"
    with Mounted(cluster, "--path", place / "mounted") as mounted:
        subprocess.run(["sh", "-ec", script], cwd=mounted.path, check=True)
        notes = b"one\n2\n3\n"
        expected = {"notes": notes, "link": b"notes", "went": b"x", "c": notes}
        assert place.persisted("mounted") == expected
        place.given({"mounted/after a refresh": b""})
        assert os.readlink(mounted / "link") == "notes"


def test_a_pin_can_be_ended_once_its_path_has_gone(place, fs):
    place.given({"pinned/a": noise(MIB)})
    fs.load(place / "pinned", pin=True)
    fs.remove(place / "pinned", recursive=True)
    fs.free(place / "pinned")
    with pytest.raises(FileNotFoundError):
        fs.free(place / "pinned")


def test_persist_refuses_what_no_bucket_will_get(place, fs):
    fs.put("/plain", b"x")
    with raises_errno(errno.EINVAL, "no backed directory"):
        fs.persist("/plain")
    with pytest.raises(FileNotFoundError):
        fs.persist(place / "mistyped")
    with pytest.raises(ValueError, match="'store' or 'bucket'"):
        fs.persist(place.path, keep="mine")
    with raises_errno(errno.EINVAL, "ttl"):
        fs.put(place / "mortal", b"x", ttl=1)
    with raises_errno(errno.ENAMETOOLONG, "1024"):
        fs.put(place / "/".join(["x" * 200] * 6), b"x")
    fs.persist("/")


def test_conflicts_overwrite_nothing_and_end_either_way(cluster, bucket):
    kinds = "changed", "deleted", "removed"
    bucket.put_all({f"{side}/{kind}": b"old" for side in ("store", "bucket") for kind in kinds})
    place = Place(cluster, bucket, refresh=1000)
    fs, mine, theirs = place.fs, {}, {}
    for side in "store", "bucket":
        bucket.put_all({f"{side}/{kind}": b"theirs" for kind in ("changed", "created", "removed")})
        bucket.delete(f"{side}/deleted")
        fs.put_many(
            {place / f"{side}/{kind}": b"mine" for kind in ("changed", "created", "deleted")}
        )
        fs.remove(place / f"{side}/removed")
        mine |= {f"{side}/{kind}": b"mine" for kind in ("changed", "created", "deleted")}
        theirs |= {f"{side}/{kind}": b"theirs" for kind in ("changed", "created", "removed")}
    bucket.put("equal", b"same")
    fs.put(place / "equal", b"same")
    with raises_errno(errno.ESTALE, "somebody else has changed .*--keep store"):
        fs.persist(place.path)
    cluster.namenode.restart()
    place.server.wait()

    assert place.objects() == theirs | {"equal": b"same"}
    assert {key: fs.get(place / key) for key in mine} == mine
    shown = json.loads(cluster.cli("status", "--json").stdout)["backings"]
    status = next(each for each in shown if each["path"] == place.path)
    assert (status["conflicts"], status["dirty_files"], status["dirty"]) == (8, 6, 24)
    assert ["store/deleted", f"somebody else has deleted {bucket.url}/store/deleted"] in status[
        "conflict_keys"
    ]
    assert fs.usage(place.path).dirty == 24

    bucket.put("store/created", b"later still")
    refused = cluster.cli("persist", place / "store", "--keep", "store")
    assert (refused.returncode, bucket.get("store/created")) == (1, b"later still")
    assert "store/created" in refused.stderr
    fs.persist(place / "store", keep="store")
    fs.persist(place / "bucket", keep="bucket")
    expected = {key: data for key, data in mine.items() if key.startswith("store/")}
    expected |= {key: data for key, data in theirs.items() if key.startswith("bucket/")}
    assert place.persisted() == expected | {"equal": b"same"}
    files = {path: fs.get(path) for path, stat in fs.walk(place.path) if not stat.is_dir}
    assert files == {place / key: data for key, data in place.objects().items()}
    place.stop()


def test_a_directory_is_a_bucket_too_and_gets_the_files_that_were_there(cluster, fs, tmp_path):
    fs.put("/nfs/before/x", noise(MIB))
    (tmp_path / "theirs").write_bytes(b"old")
    server = cluster.add_backing("/nfs", str(tmp_path), write_back=True)
    fs.rename("/nfs/theirs", "/nfs/renamed")
    fs.persist("/nfs")
    assert (tmp_path / "before/x").read_bytes() == noise(MIB)
    fs.rename("/nfs/renamed", "/nfs/before", replace=True)
    fs.persist("/nfs")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"before": b"old"}
    server.kill()
