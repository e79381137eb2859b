"""Write-back while servers die, freeze or lack rights, and while the bucket fails."""

import errno
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backing.places import Place
from tests.cluster import Cluster
from tests.data import MIB, noise, raises_errno
from tests.waiting import until

PARTS = noise(8 * MIB + 1)
READ_ONLY = "s3:ListBucket", "s3:GetObject"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, capacity="128Mi", lease_time=2, dead_time=2) as cluster:
        yield cluster


@pytest.fixture
def make_place(cluster, bucket, proxy):
    made = []

    def make(objects=None, environment=proxy.environment):
        bucket.put_all(objects or {})
        made.append(Place(cluster, bucket, environment, refresh=1000))
        return made[-1]

    yield make
    for place in made:
        place.stop()


def uploads(minio, bucket, *keys):
    """MinIO lists them only for a whole key. Without one, it gives those of every bucket."""
    pages = (minio.client.list_multipart_uploads(Bucket=bucket.name, Prefix=key) for key in keys)
    return [each["UploadId"] for page in pages for each in page.get("Uploads", ())]


def test_a_server_is_killed_at_every_step_of_a_change(make_place, proxy, minio, bucket):
    place = make_place({"deleted": b"old", "grown": noise(MIB)})
    fs, steps = place.fs, ("begin", "part", "complete", "put", "delete")
    theirs = minio.client.create_multipart_upload(Bucket=bucket.name, Key="begin")["UploadId"]
    # The bucket takes each of these requests, and nobody hears of it.
    for step in steps:
        fault = proxy.inject("hold-answer", step)
        if step == "delete":
            fs.remove(place / "deleted")
        elif step == "put":
            with fs.open(place / "grown", "ab") as file:
                file.write(b"1")
        else:
            fs.put(place / step, PARTS)
        assert fault.reached.wait(60)
    place.stop()
    proxy.heal()
    assert set(place.objects()) == {"complete", "grown"}
    assert len(uploads(minio, bucket, *steps)) == 3

    # The files move on, so the bucket's objects are neither the old versions nor the latest.
    fs.put(place / "complete", b"later")
    fs.put(place / "deleted", b"again")
    fs.rename(place / "grown", place / "moved")
    fs.remove(place / "part")
    place.cluster.namenode.restart()
    place.add_server()
    assert fs.get(place / "moved") == noise(MIB) + b"1"
    expected = {"begin": PARTS, "complete": b"later", "deleted": b"again"}
    assert place.persisted() == expected | {"moved": noise(MIB) + b"1"}
    assert uploads(minio, bucket, *steps) == [theirs]


def test_a_frozen_server_wrongs_nothing_when_it_wakes(make_place, proxy, minio, bucket):
    place = make_place({"deleted": b"same"})
    fs, late = place.fs, proxy.inject("hold", "put", "delete", "complete", times=3)
    fs.put_many({place / "small": b"stale", place / "large": PARTS})
    fs.remove(place / "deleted")
    until(lambda: late.times == 0)
    place.server.pause()
    place.add_server(minio.environment)
    fs.remove(place / "small")
    fs.remove(place / "large")
    fs.put(place / "deleted", b"same")
    # Each key is now as the stale requests expect it, so no condition would stop them.
    assert place.persisted() == {"deleted": b"same"}
    late.release.set()
    until(lambda: len(late.statuses) == 3)
    place.server.resume()
    until(lambda: len(place.status.servers) == 2)
    assert sorted(late.statuses) == [403, 403, 404]
    assert (place.persisted(), uploads(minio, bucket, "large")) == ({"deleted": b"same"}, [])


def test_an_outage_is_named_and_outlasted(make_place, proxy, cluster):
    place = make_place({"old": b"renamed"})
    place.fs.load(place / "old")
    outage = proxy.inject((503, "SlowDown"), times=math.inf)
    place.fs.put(place / "new", PARTS)
    place.fs.rename(place / "old", place / "renamed")
    with cluster.connect(timeout=1) as hasty, raises_errno(errno.ETIMEDOUT, "503|SlowDown"):
        hasty.persist(place.path)
    status = place.status
    assert (status.dirty_files, status.deletions, status.dirty) == (2, 1, len(PARTS) + 7)
    assert status.dirty_seconds >= 1
    assert place.fs.get(place / "new") == PARTS
    with ThreadPoolExecutor() as thread:
        waiting = thread.submit(place.persisted)
        proxy.inject("lose", "put", "begin", "complete", "delete", times=4)
        outage.times = 0
        assert waiting.result() == {"new": PARTS, "renamed": b"renamed"}


def test_changed_and_renamed_files_outlast_their_old_objects(make_place, proxy, bucket):
    old = {name: noise(3 * MIB, name) for name in ("log", "file", "tree/deep/a", "leaving/a")}
    place = make_place(old)
    fs = place.fs
    proxy.inject((403, "AccessDenied"), "put", "head", times=math.inf)
    with fs.open(place / "log", "ab") as file:
        file.write(b"more")
    fs.rename(place / "file", place / "renamed")
    fs.rename(place / "tree", place / "moved")
    fs.rename(place / "leaving", "/left")
    bucket.put_all(dict.fromkeys(old, b"theirs"))
    proxy.heal()
    with raises_errno(errno.ESTALE, "somebody else has changed"):
        fs.persist(place.path)
    fs.persist(place.path, keep="store")
    moved = {"renamed": old["file"], "moved/deep/a": old["tree/deep/a"]}
    assert place.objects() == {"log": old["log"] + b"more", **moved}
    assert fs.get("/left/a") == old["leaving/a"]


def test_an_upload_begins_again_after_a_conflicting_request(make_place, proxy):
    place = make_place()
    proxy.inject((409, "ConditionalRequestConflict"), "complete")
    place.fs.put(place / "large", PARTS)
    assert (place.persisted(), proxy.count("begin")) == ({"large": PARTS}, 2)


def test_without_rights_dirty_files_stay_whole_and_outlast_detaching(make_place, minio, cluster):
    objects = {name: noise(2 * MIB, name) for name in ("appended", "tree/a", "removed", "clean")}
    place = make_place(objects, minio.environment | minio.keys_for(*READ_ONLY))
    fs = place.fs
    with fs.open(place / "appended", "ab") as file:
        file.write(b"more")
    fs.rename(place / "tree", place / "moved")
    place.stop()
    file = cluster.connect(timeout=1).open(place / "removed", "ab")
    file.write(b"more")
    with raises_errno(errno.ETIMEDOUT, "no backing server"):
        file.close()
    fs.remove(place / "removed")

    place.add_server()
    with raises_errno(errno.EACCES, "no right to put_object"):
        fs.persist(place / "appended")
    assert "no right" in place.status.error
    # What they inherited from clean files gets the cluster's two copies too.
    until(lambda: fs.usage(place.path).stored == 8 * MIB)
    place.stop()
    assert "kept 2 files" in cluster.cli("backing", "--path", place.path, "--detach").stdout
    cluster.datanodes[0].kill()
    assert fs.get(place / "appended") == objects["appended"] + b"more"
    assert fs.get(place / "moved/a") == objects["tree/a"]
    assert place.objects() == objects
    cluster.datanodes[0].start()


def test_blocks_that_were_lost_while_clean_still_reach_their_new_place(make_place, cluster):
    old = noise(4 * MIB)
    place = make_place({"patched": old, "moved out": old})
    fs = place.fs
    fs.load(place.path)
    lost = fs.locations(place / "patched")[3].locations
    (victim,) = (each for each in cluster.datanodes if each.options["location"] in lost)
    victim.kill()
    until(lambda: victim.status.state == "dead")
    with fs.open(place / "patched", "r+b") as file:
        file.write(b"new")
    fs.rename(place / "moved out", "/moved out")
    assert place.persisted() == {"patched": b"new" + old[3:]}
    assert (fs.get("/moved out"), fs.get(place / "patched")) == (old, b"new" + old[3:])
    victim.start()


def test_a_restored_or_lost_journal_deletes_and_overwrites_nothing(bucket, tmp_path):
    bucket.put("first", b"old")
    with Cluster(0, lease_time=2) as cluster:
        place, namenode = Place(cluster, bucket), cluster.namenode
        place.stop()
        place.fs.put_many({place / "first": b"backed up", place / "same": b"unchanged since"})
        namenode.kill()
        shutil.copytree(namenode.directory, tmp_path / "backup")
        namenode.start()
        place.server.start()
        place.fs.put_many({place / "first": b"later", place / "second": b"later too"})
        objects = place.persisted()

        namenode.kill()
        shutil.rmtree(namenode.directory)
        shutil.copytree(tmp_path / "backup", namenode.directory)
        namenode.start()
        with raises_errno(errno.ESTALE, "has changed .*/first;"):
            cluster.connect().persist(place.path)

        place.stop()
        namenode.kill()
        shutil.rmtree(namenode.directory)
        namenode.start()
        place.server.start()
        (fs := cluster.connect()).persist(place.path)
        assert (fs.listdir(place.path), place.objects()) == (sorted(objects), objects)
