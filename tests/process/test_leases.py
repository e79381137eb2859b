"""A process keeps its leases while it lives, even when none of its threads can run."""

import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest

from crail import h5
from crail.client.internal import session_of
from crail.wire import cluster as cluster_calls
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire.records import AllocationRequest
from tests.cluster import is_stopped
from tests.data import MIB, noise, raises_errno
from tests.faults.proxy import Proxy
from tests.waiting import until

# `getchar` stands for a solver that keeps the GIL. It begins before any renewal can have been made.
HOLDER = """
import crail, ctypes, os, sys
from crail import h5
fs = crail.connect()
with h5.File("/run.h5", "w", client=fs) as f, fs.open("/out", "wb") as file:
    f["input"] = 1
    file.write(b"w" * (2 << 20))
    with next(fs.splits("job")):
        if "fork" in sys.argv and not os.fork():
            os.read(0, 1), os._exit(0)
        print(f._session.id, flush=True)
        ctypes.PyDLL(None).getchar()
    f["result"] = 2
"""


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(1, "8Mi", lease_time=1)
    cluster.add_objectserver()
    fs = cluster.connect()
    fs.put("/input", b"x")
    fs.create_splits("job", "/input", lease=1)
    return cluster


@contextlib.contextmanager
def holding(cluster, *arguments, **environment):
    """Yields the process and its HDF5 session, once it holds one lease of each kind."""
    command, pipe = [sys.executable, "-c", HOLDER, *arguments], subprocess.PIPE
    environment = os.environ | cluster.environment | environment
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe) as holder:
        try:
            session = holder.stdout.readline().decode().strip()
            assert session, holder.stderr.read()
            yield holder, session
        finally:
            holder.kill()


def let_leases_pass(fs, count):
    """Goes by the NameNode's own clock: leases that nobody renews lapse one after the other."""
    call = session_of(fs).namenode.call
    for _ in range(count):
        lease, _ = call(calls.open_lease, 0)
        request = AllocationRequest(4096, 0, False, None, ())
        alias = call(calls.allocate, lease, "/unpublished", None, request).alias
        until(lambda alias=alias: not call(cluster_calls.lease_is_live, alias))


def has_lapsed(fs, session):
    return bool(session_of(fs).namenode.call(calls.lapsed_sessions, (session,), 1.0))


def finishes(holder, fs):
    assert holder.communicate(b"\n", timeout=60)[1] == b""
    with h5.File("/run.h5", client=fs) as f:
        return list(f) == ["input", "result"] and fs.get("/out") == b"w" * (2 * MIB)


def test_a_call_that_keeps_the_gil_costs_no_lease(cluster):
    fs = cluster.connect()
    with holding(cluster) as (holder, session):
        let_leases_pass(fs, 4)
        assert not has_lapsed(fs, session)
        assert not list(fs.splits("job", wait=False))
        assert finishes(holder, fs)


def test_a_dead_process_loses_its_leases_although_its_child_lives(cluster):
    fs = cluster.connect()
    with holding(cluster, "fork") as (holder, session):
        holder.kill()
        assert next(fs.splits("job")).path == "/input"
        until(lambda: has_lapsed(fs, session) and cluster.used() < MIB)


def test_a_stopped_process_loses_its_leases_with_its_connection(cluster):
    fs = cluster.connect()
    with (
        Proxy(cluster.namenode.address) as proxy,
        holding(cluster, CRAIL_URL=proxy.address.url) as (holder, session),
    ):
        holder.send_signal(signal.SIGSTOP)
        until(lambda: is_stopped(holder.pid))
        proxy.cut()
        until(lambda: has_lapsed(fs, session) and cluster.used() < MIB)


def test_work_outlasts_a_restart_under_a_held_gil_but_splits_go_out_again(cluster):
    fs = cluster.connect()
    with holding(cluster) as (holder, session):
        cluster.namenode.restart()
        cluster.wait_until_live()
        assert next(fs.splits("job")).path == "/input"
        let_leases_pass(fs, 2)
        assert not has_lapsed(fs, session)
        assert finishes(holder, fs)


@pytest.mark.parametrize("need", ["room", "drain"])
def test_a_writer_that_died_during_an_outage_gives_way(cluster, need):
    fs = cluster.connect()
    with holding(cluster) as (holder, session):
        cluster.namenode.kill()
        holder.kill()
    cluster.namenode.start()
    cluster.wait_until_live()
    if need == "room":
        fs.put("/large", noise(7 * MIB))
        assert not has_lapsed(fs, session)
        with raises_errno(errno.ENOSPC, "full"):
            fs.put("/larger", noise(2 * MIB))
        assert has_lapsed(fs, session)
    else:
        cluster.add_datanode()
        assert cluster.cli("drain", cluster.datanodes[0].id, "--timeout", 30).returncode == 0


def test_what_a_running_client_has_let_go_lapses(cluster):
    fs = cluster.connect()
    with fs.open("/out", "wb") as file:
        file.write(noise(2 * MIB))
        # This split and its lease are lost, as they are when an interrupt follows the call.
        split = next(fs.splits("job"))
        split._consumer._held.clear()
        assert next(cluster.connect().splits("job", "other")).index == split.index
    assert fs.get("/out") == noise(2 * MIB)


def test_more_splits_than_fit_one_renewal_are_all_kept(make_cluster):
    fs = make_cluster(1, lease_time=1, sync="interval").connect()
    fs.put("/input", bytes(count := limits.BATCH + 10))
    fs.create_splits("job", "/input", size=1, lease=0.5)
    held = list(fs.splits("job"))
    let_leases_pass(fs, 1)
    assert fs.splits_status("job").leased == len(held) == count
