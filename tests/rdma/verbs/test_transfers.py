"""One-sided reads and writes, through the client and through single lanes."""

import contextlib
import errno
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.endpoints.base import Access, Unavailable
from crail.endpoints.group import EndpointGroup
from crail.endpoints.rdma.checksums import Checksummer
from crail.endpoints.rdma.endpoint import RdmaGroup
from crail.endpoints.rdma.lane import RdmaLane
from crail.net.host import has_spare_cpu
from crail.net.rdma.connection import READ, SIGNALED, WRITE, QueuePair
from crail.net.rdma.verbs import Completions
from crail.rpc import policy
from crail.rpc.policy import TransportPolicy
from crail.wire.addresses import Address
from crail.wire.arena import PAGE
from crail.wire.blocks import checksum
from crail.wire.stamps import BlockData
from tests.data import KIB, MIB, noise, raises_errno
from tests.rdma.rig import ADDRESS, loopback_bytes, rdma_cluster
from tests.rdma.tools import allocate, first_copy
from tests.rot import flip, place_of
from tests.waiting import until

SIZES = 16 * KIB + 1, 100_001, MIB, 3 * MIB + 5


@pytest.mark.parametrize(
    "settings",
    [{}, {"mode": "active"}, {"max_wr": 1, "max_sge": 1, "cq_size": 1}, {"max_wr": 2}],
    ids=["passive", "active", "one request", "two requests"],
)
def test_files_make_the_round_trip(connect, settings):
    fs = connect(**settings)
    for size in SIZES:
        data = noise(size)
        fs.put("/file", data)
        assert fs.get("/file") == data
    assert fs.counters() == {"tcp": 0, "shm": 0, "rdma": 2 * sum(SIZES)}
    with fs.open("/file") as file:
        assert file.pread(10, MIB - 5) == data[MIB - 5 : MIB + 5]
        assert b"".join(iter(lambda: file.read(300_000), b"")) == data


def test_transports_see_each_others_bytes_and_rdma_puts_none_on_tcp(cluster, fs):
    data, other = noise(4 * MIB), cluster.connect(transport="tcp")
    other.put("/tcp", data)
    on_tcp = loopback_bytes()
    fs.put("/rdma", fs.get("/tcp"))
    assert loopback_bytes() - on_tcp < MIB / 4
    assert other.get("/rdma") == data


def test_a_read_needs_nothing_of_the_datanodes_process(cluster, fs):
    fs.put("/file", data := noise(3 * MIB))
    with fs.open("/file") as file:
        cluster.datanodes[0].pause()
        assert file.read() == data


def test_a_read_of_a_removed_file_is_stale(cluster, fs):
    fs.put("/file", noise(MIB))
    with fs.open("/file") as file:
        fs.remove("/file")
        until(lambda: not cluster.used())
        fs.put("/other", noise(MIB, seed=1))
        with pytest.raises(OSError, match="/file") as caught:
            file.pread(100, 0)
    assert caught.value.errno == errno.ESTALE


def test_stamps_go_with_writes_and_with_reads_of_a_part(fs, watch):
    lease, copy, peer = allocate(fs, MIB)
    lane, data = fs._session.group.endpoint(peer).lane(lease), memoryview(bytearray(MIB))
    batches = watch(QueuePair, "post_all", lambda _, pair, batch: batch)
    lane.begin_write(copy, BlockData(data))
    lane.finish_write()
    for part, expected in (data, checksum(data)), (data[:10], None):
        lane.begin_read(copy, 0, len(part), part, expected)
        assert lane.finish_read(part)
    assert [[(*work[1:3], work[3][0][1]) for work in batch] for batch in batches] == [
        [(WRITE, 0, MIB), (WRITE, 0, 2048), (READ, SIGNALED, 8)],
        [(READ, SIGNALED, MIB)],
        [(READ, 0, PAGE), (READ, SIGNALED, 8)],
    ]


def test_a_flipped_bit_fails_a_read_of_any_size(cluster, fs):
    fs.put("/file", data := noise(MIB))
    flip(cluster.datanodes[0], place_of(fs, cluster.datanodes[0], "/file", 500_000)[0])
    with fs.open("/file") as file:
        for size, offset in (1, 500_000), (PAGE, 122 * PAGE), (600_001, 7), (MIB, 0):
            with raises_errno(errno.EIO, "no good copy"):
                file.pread(size, offset)
        assert file.pread(400_000, 3) == data[3:400_003]


def test_a_block_whose_stamps_outgrow_the_ring():
    with rdma_cluster(1, "16Mi", block_size="8Mi") as cluster:
        fs, data = cluster.connect(transport="rdma"), noise(6 * MIB + 5)
        fs.put("/file", data)
        with fs.open("/file") as file:
            assert file.pread(6 * MIB, 3) == data[3 : 6 * MIB + 3]
        assert fs.counters()["rdma"] == len(data) + 6 * MIB


@pytest.mark.parametrize("ahead", [False, True], ids=["in place", "read ahead"])
def test_blocks_that_are_checked_together_each_get_their_own_verdict(fs, watch, ahead):
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    lane, good = fs._session.group.endpoint(peer).lane(), checksum(data)
    together = watch(Checksummer, "checksums", lambda sums, *_: len(sums))
    expected = [good, good ^ 1, None, good, good ^ 1, good]
    buffers = [memoryview(bytearray(MIB)) for _ in expected]
    for wanted, into in zip(expected, buffers, strict=True):
        lane.begin_read(copy, 0, MIB, None if ahead else into, wanted)
    lane.flush()
    while lane._in_flight:
        lane._await_completion()
    assert [lane.finish_read(into) for into in buffers] == [True, False, True, True, False, True]
    assert all(into == data for into in buffers)
    assert together == [5] * has_spare_cpu()
    lane.begin_read(copy, 0, MIB, None, good ^ 1)
    assert not lane.finish_read(buffers[0])


def test_all_datanodes_are_at_work_while_one_is_waited_for(watch):
    with rdma_cluster(2, "16Mi") as cluster:
        fs = cluster.connect(transport="rdma")
        fs.put("/file", data := noise(4 * MIB))
        steps = watch(
            RdmaLane, "_await_completion", lambda _, lane: [len(each._batch) for each in lanes]
        )
        lanes = watch(RdmaLane, "_begin", lambda _, lane, transfer: lane)
        fs.put("/file", data)
        assert fs.get("/file") == data
    assert len(set(lanes)) == 2
    assert {held_back for step in steps for held_back in step} == {0}


def test_a_copy_in_many_runs(fs):
    lease, whole, peer = allocate(fs, MIB)
    first = whole.runs[0][0]
    copy = whole._replace(runs=(*((first + 255 - 2 * n, 1) for n in range(50)), (first, 100)))
    data, into = noise(150 * PAGE - 7), memoryview(bytearray(140 * PAGE))
    endpoint = fs._session.group.endpoint(peer)
    lane = endpoint.lane(lease)
    lane.begin_write(copy, BlockData(memoryview(data)))
    lane.finish_write()
    lane.release()
    assert endpoint.read(copy, 5000, into)
    assert into == data[5000 : 5000 + len(into)]
    assert not endpoint.read(copy._replace(generation=copy.generation + 1), 0, into)


@pytest.mark.parametrize(("max_wr", "most"), [(3, 3), (32, 8)])
def test_max_wr_bounds_the_requests_in_flight(connect, watch, max_wr, most):
    fs = connect(max_wr=max_wr)
    fs.put("/file", noise(8 * MIB))
    in_flight = watch(RdmaLane, "_request", lambda _, lane, *request: len(lane._in_flight))
    fs.get("/file")
    assert max(in_flight) == most  # There are eight blocks.


@pytest.mark.parametrize("max_sge", [1, 3])
def test_max_sge_bounds_the_buffers_of_a_request(connect, watch, max_sge):
    fs = connect(max_sge=max_sge)
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    segments = watch(QueuePair, "post_all", lambda _, pair, batch: len(batch[0][3]))
    lane, into = fs._session.group.endpoint(peer).lane(), memoryview(bytearray(MIB))
    lane.begin_read(copy, 0, MIB, None, None)
    assert lane.finish_read(into)
    assert (into, max(segments)) == (data, max_sge)


def test_cq_size_sizes_the_completion_queue(connect, watch):
    sizes = watch(Completions, "__init__", lambda _, queue, *made: queue.queue.cqe)
    connect(cq_size=1000).put("/file", noise(MIB))
    assert max(sizes) >= 1000


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"max_sge": 1024}, "MAX_SGE needs max_sge"), ({"cq_size": 1 << 30}, "CQ_SIZE needs max_cqe")],
)
def test_settings_are_checked_against_the_device(connect, settings, cause):
    with pytest.raises(ValueError, match=f"CRAIL_RDMA_{cause}"):
        connect(**settings).put("/file", noise(MIB))


@pytest.mark.parametrize("mode", ["passive", "active"])
def test_the_mode_decides_who_polls(connect, watch, mode):
    def waker_runs():
        return any(thread.name == "crail-rdma" for thread in threading.enumerate())

    fs = connect(mode=mode)
    fs.put("/file", noise(MIB))
    with fs.open("/file") as file:
        pollers = watch(Completions, "poll", lambda *_: threading.current_thread().name)
        file.read()
    # The NameNode's connection is its caller's to poll in either mode, but a read needs none.
    assert set(pollers) - {"crail-renewal"} == {"crail-rdma" if mode == "active" else "MainThread"}
    assert waker_runs() == (mode == "active")
    fs.close()
    until(lambda: not waker_runs())


@pytest.mark.parametrize("mode", ["passive", "active"])
def test_threads_share_one_endpoint(connect, watch, mode):
    fs, endpoints = connect(mode=mode), watch(RdmaGroup, "connect", lambda made, *_: made)

    def work(number):
        for size in 30_000, MIB + number:
            fs.put(f"/{number}", data := noise(size, number))
            assert fs.get(f"/{number}") == data

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert len(endpoints) == 1


def test_reads_that_are_given_up_leave_the_connection_usable(fs, watch):
    fs.put("/file", data := noise(6 * MIB))
    connections = watch(RdmaLane, "__init__", lambda *_: None)
    for _ in range(3):
        with fs.open("/file") as file:
            assert [file.read(MIB) for _ in range(3)][-1] == data[2 * MIB : 3 * MIB]
    assert not connections


@contextlib.contextmanager
def group_of(cluster, fs, transport):
    access = Access(cluster.token, fs._session.namenode.cluster, 30)
    with contextlib.closing(EndpointGroup(TransportPolicy(transport), access)) as group:
        yield group


def test_auto_takes_shm_then_rdma_then_tcp(cluster, fs, caplog):
    fs.put("/file", noise(MIB))
    _, near = first_copy(fs, "/file")
    far = near._replace(contact=near.contact._replace(socket="@crail/elsewhere"))
    plain = far._replace(contact=far.contact._replace(rdma=""))
    for peer, expected in (near, "shm"), (far, "rdma"), (plain, "tcp"):
        with group_of(cluster, fs, "auto") as group:
            assert group.endpoint(peer).transport == expected
    assert not caplog.records
    with group_of(cluster, fs, "rdma") as group, pytest.raises(Unavailable, match="without --rdma"):
        group.endpoint(plain)


def test_auto_returns_to_rdma_after_a_passing_failure(cluster, fs, monkeypatch):
    monkeypatch.setattr(policy, "_FIRST_PAUSE", 1)
    fs.put("/file", noise(MIB))
    _, peer = first_copy(fs, "/file")
    far = peer._replace(contact=peer.contact._replace(socket="@crail/elsewhere"))
    deaf = far._replace(contact=far.contact._replace(rdma=str(Address(ADDRESS, 1))))
    with group_of(cluster, fs, "auto") as group:
        assert group.endpoint(deaf).transport == "tcp"
        until(lambda: group.endpoint(far).transport == "rdma")


def test_auto_says_once_why_it_passed_over_rdma(cluster, fs, caplog, monkeypatch):
    fs.put("/file", data := noise(MIB))
    _, peer = first_copy(fs, "/file")
    far = peer._replace(contact=peer.contact._replace(socket="@crail/elsewhere"))
    monkeypatch.setenv("CRAIL_RDMA_RESOURCE", "example.com/vf")
    monkeypatch.setenv("PCIDEVICE_EXAMPLE_COM_VF", "ffff:ff:1f.7")
    with caplog.at_level(logging.INFO), cluster.connect(transport="auto") as client:
        assert client._session.group.endpoint(far).transport == "tcp"
        assert client.get("/file") == data
    (record,) = caplog.records
    assert "offers RDMA, but TCP is used: example.com/vf gave ffff:ff:1f.7" in record.message
    with pytest.raises(OSError, match="which has no RDMA device"):
        cluster.connect(transport="rdma")
