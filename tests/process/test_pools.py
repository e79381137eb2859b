"""Callers take turns on a client's connections, and what is no longer used is closed."""

import contextlib
import os
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.client.internal import session_of
from crail.net import sockets, sweeper
from crail.rpc import pool
from crail.wire import cluster as cluster_calls
from crail.wire import namenode as calls
from tests.data import KIB, MIB, noise
from tests.holdings import connections_to, has_mapped
from tests.waiting import until

THREADS = 200


@pytest.fixture
def dials(monkeypatch):
    """Counts the connections that this process makes, by address."""
    made, dial = Counter(), sockets.Connection.dial

    def counted(connection, address):
        made[address] += 1
        dial(connection, address)

    monkeypatch.setattr(sockets.Connection, "dial", counted)
    return made


@pytest.fixture
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(sweeper, "SECONDS", 0.01)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_hundreds_of_threads_share_a_few_connections(calm_cluster, home, dials, transport):
    fs, data = calm_cluster.connect(transport=transport), noise(200 * KIB)

    def work(number):
        fs.put(f"{home}/{number}", data, replication=1 + number % 2)
        return fs.get(f"{home}/{number}")

    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(3):
            assert set(threads.map(work, range(THREADS))) == {data}
    assert max(dials.values()) < 3 * pool.MOST_IN_USE


def test_callers_wait_for_a_stalled_namenode_in_line_and_no_longer_than_their_timeout(make_cluster):
    cluster = make_cluster(0)
    fs = cluster.connect(timeout=1)
    cluster.namenode.pause()
    with ThreadPoolExecutor(THREADS) as threads:
        asked, most = [threads.submit(fs.stat, "/") for _ in range(THREADS)], 0
        while not all(each.done() for each in asked):
            most = max(most, len(connections_to(cluster.namenode)))
    assert all(isinstance(each.exception(), TimeoutError) for each in asked)
    assert most < 2 * pool.MOST_IN_USE
    cluster.namenode.resume()
    assert fs.stat("/").is_dir


def test_neither_a_session_call_nor_a_call_within_a_call_waits_for_a_turn(
    calm_cluster, monkeypatch
):
    monkeypatch.setattr(pool, "MOST_IN_USE", 1)
    fs = calm_cluster.connect(timeout=1)
    namenode = session_of(fs).namenode

    def while_the_only_turn_is_taken():
        yield (fs.stat("/") and "/",)
        with ThreadPoolExecutor(1) as other:
            assert other.submit(namenode.call, cluster_calls.object_servers).result() == ()
            with pytest.raises(TimeoutError, match="every connection to it stayed busy"):
                other.submit(fs.stat, "/").result()

    assert len(namenode.pipeline(calls.stat, while_the_only_turn_is_taken())) == 1


def test_threads_that_need_two_members_in_either_order_do_not_wait_for_each_other(
    calm_cluster, home, monkeypatch
):
    monkeypatch.setattr(pool, "MOST_IN_USE", 1)
    fs, data = calm_cluster.connect(transport="tcp"), noise(MIB)

    def work(number):
        fs.put(f"{home}/{number}", data, replication=2)
        return fs.get(f"{home}/{number}")

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(work, range(32))) == {data}


def test_an_idle_client_keeps_only_one_connection_to_the_namenode(make_cluster, quick_sweeps):
    cluster = make_cluster(1)
    fs, data, together = cluster.connect(transport="tcp"), noise(MIB), threading.Barrier(8)

    def work(_):
        together.wait()
        return fs.get("/f")

    def is_crowded():
        assert set(threads.map(work, range(8))) == {data}
        return len(connections_to(cluster.namenode)) > 1

    cluster.connect().put("/f", data)
    others = len(connections_to(cluster.namenode)) - 1
    with ThreadPoolExecutor(8) as threads:
        until(is_crowded)
    until(lambda: not connections_to(cluster.datanodes[0]))
    until(lambda: len(connections_to(cluster.namenode)) <= others + 1)
    assert fs.get("/f") == data


def test_hundreds_of_open_files_neither_churn_connections_nor_hold_one_each(
    calm_cluster, home, dials
):
    fs, block = calm_cluster.connect(transport="tcp"), noise(64 * KIB)
    writers = [fs.open(f"{home}/{number}", "wb") for number in range(THREADS)]
    for writer in writers * 4:
        writer.write(block)
    for writer in writers:
        writer.close()
    readers = [fs.open(writer.name) for writer in writers]
    assert all(reader.read(len(block)) == block for reader in readers * 4)
    assert max(dials.values()) <= pool.MOST_IN_USE


def test_idle_files_give_their_connections_up_and_then_go_on(make_cluster, quick_sweeps):
    cluster = make_cluster(1, block_size="64Ki")
    fs, data, half = cluster.connect(transport="tcp"), noise(MIB), MIB // 2
    fs.put("/old", data)
    with fs.open("/old") as reader, fs.open("/new", "wb") as writer:
        assert reader.read(128 * KIB) + reader.read(half - 128 * KIB) == data[:half]
        writer.write(data[:half])
        until(lambda: not connections_to(cluster.datanodes[0]))
        writer.write(data[half:])
        assert reader.read() == data[half:]
    assert fs.get("/new") == data
    assert not session_of(fs).group._failed_at


def test_an_idle_writer_sends_again_what_a_stalled_datanode_never_confirmed(
    make_cluster, quick_sweeps
):
    cluster = make_cluster(1, block_size="64Ki")
    fs, block = cluster.connect(transport="tcp", timeout=8), noise(64 * KIB)
    with fs.open("/f", "wb") as writer:
        writer.write(bytearray(block))
        cluster.datanodes[0].pause()
        writer.write(block)
        until(lambda: not connections_to(cluster.datanodes[0]))
        cluster.datanodes[0].resume()
    assert fs.get("/f") == block * 2


def end_connections(earlier):
    """To the client, this is as if the servers had closed all that it has opened since."""
    for reference in sockets._connections - earlier:
        with contextlib.suppress(OSError, AttributeError):
            reference().shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("noticed", [True, False], ids=["before use", "in use"])
def test_a_connection_that_was_closed_while_idle_is_replaced_at_once(
    calm_cluster, home, monkeypatch, noticed
):
    earlier = sockets._connections.copy()
    fs, data, path = calm_cluster.connect(transport="tcp"), noise(MIB), f"{home}/f"
    fs.put(path, data)
    file = fs.open(path)
    if noticed:
        monkeypatch.setattr("crail.net.backoff.Backoff.next_pause", lambda _: pytest.fail("paused"))
    else:
        monkeypatch.setattr(sockets.Connection, "has_ended", lambda _: False)
    for operation, expected in [
        (lambda: fs.stat_many([path])[0].size, MIB),
        (lambda: file.pread(10, 5), data[5:15]),
        (lambda: fs.get(path), data),
        (lambda: fs.put(path, data) > 0, True),
    ]:
        end_connections(earlier)
        assert operation() == expected
    assert not session_of(fs).group._failed_at


def test_a_departed_arena_is_unmapped_by_idle_clients_and_by_its_neighbours(make_cluster):
    cluster = make_cluster(1, capacity="16Mi")
    fs, data = cluster.connect(transport="shm"), noise(2 * MIB)
    fs.put("/f", data, replication=1)
    file = fs.open("/f")
    assert file.read(MIB) == data[:MIB]
    departing, neighbour = cluster.datanodes[0], cluster.add_datanode()
    assert cluster.cli("drain", departing.id).returncode == 0
    holders = os.getpid(), neighbour.pid
    assert all(has_mapped(pid, departing) for pid in holders)
    kept = session_of(fs).group.mapped.copy()  # As a traceback might keep it.
    departing.kill()
    until(lambda: not any(has_mapped(pid, departing) for pid in holders))
    assert kept
    assert file.read() == data[MIB:]
