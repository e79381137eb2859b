"""What the split into a core and a driver promises."""

import asyncio
import time
import weakref

import pytest

import crail
from crail.client.internal import session_of
from crail.endpoints.blocking import run
from tests.data import MIB, noise
from tests.waiting import until


def test_the_blocking_driver_refuses_a_coroutine_that_suspends():
    with pytest.raises(RuntimeError, match="needs an event loop"):
        run(asyncio.sleep(0))


def test_a_blocking_listing_outlasts_an_event_loop_that_it_began_in(calm_cluster, home):
    fs = calm_cluster.connect()
    fs.put(f"{home}/d/f", b"")
    walk = fs.walk(home)

    async def first():
        return next(walk)

    assert [path for path, _ in [asyncio.run(first()), *walk]] == [f"{home}/d", f"{home}/d/f"]


def test_leases_are_renewed_by_a_thread_that_ends_when_none_is_held(make_cluster):
    cluster = make_cluster(1, lease_time=1)
    fs = cluster.connect()
    renewer = session_of(fs).renewer
    with fs.open("/out", "wb") as file:
        file.write(noise(2 * MIB))
        until(renewer.running.locked)
    until(lambda: not renewer.running.locked())
    assert renewer._connection is None


def test_the_renewing_thread_does_not_keep_a_dropped_client_alive(calm_cluster, home):
    fs = crail.connect(calm_cluster.url, calm_cluster.token)
    fs.put(f"{home}/f", noise(MIB))
    session = weakref.ref(session_of(fs))
    del fs
    until(lambda: session() is None, timeout=1)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_small_read_whose_first_attempt_fails_goes_on_to_another_copy(make_cluster, transport):
    cluster = make_cluster(2, replication=2)
    fs, data = cluster.connect(transport=transport, location="host0"), noise(MIB)
    fs.put("/f", data)
    cluster.datanodes[0].kill()
    with cluster.connect(transport=transport, location="host0").open("/f") as file:
        assert file.pread(4096, 100) == data[100:4196]


def test_a_failed_first_attempt_counts_towards_the_time_out(make_cluster):
    cluster = make_cluster(1, dead_time=60)
    fs = cluster.connect(transport="tcp", timeout=2)
    fs.put("/f", noise(MIB))
    with fs.open("/f") as file:
        cluster.datanodes[0].pause()
        began = time.monotonic()
        with pytest.raises(TimeoutError, match="no progress for 2 s: DataNode"):
            file.pread(4096, 0)
        # The one attempt takes 2 s, and a second would make it 4.
        assert time.monotonic() - began < 3.9
        cluster.datanodes[0].resume()
