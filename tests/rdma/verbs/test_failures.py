"""Who may touch an arena, and what callers see when a DataNode stops or dies."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.endpoints.base import Access, LeaseRefused
from crail.endpoints.rdma.endpoint import RdmaGroup
from crail.net.rdma.connection import READ, SIGNALED
from crail.net.rdma.verbs import Region
from crail.rpc.rdma_channel import FOR_CALLS, ONE_SIDED, RdmaChannel
from crail.wire.addresses import parse_address
from crail.wire.framing import decode_reply, encode
from tests.data import MIB, noise
from tests.rdma.tools import Child, allocate, first_copy
from tests.waiting import until


def write(lane, copy, data):
    lane.begin_write(copy, memoryview(data))
    lane.finish_write()


def test_without_the_token_there_is_no_key_and_no_key_works(fs):
    fs.put("/file", noise(MIB))
    _, peer = first_copy(fs, "/file")
    address = parse_address(peer.contact.rdma)

    with pytest.raises(PermissionError, match="wrong token"):
        RdmaGroup(Access("wrong", "", 30)).connect(peer)

    asker = RdmaChannel(address, 30)
    asker.send(encode(("grant_reads", ())))
    with pytest.raises(OSError, match="expected Crail's handshake"):
        decode_reply(asker.receive())

    grant = fs._link.group.endpoint(peer).lane()._grant
    reader = RdmaChannel(address, 30, FOR_CALLS._replace(requests=1, completions=1))
    with contextlib.closing(Region.allocate(reader.device, 8)) as into:
        segment = into.address, 8, into.key
        reader.pair.post(ONE_SIDED | 1, READ, SIGNALED, [segment], grant.key, grant.address)
        with pytest.raises(ConnectionResetError, match="refused"):
            reader.advance()
        assert into.view == bytes(8)


def test_writing_takes_a_live_lease(fs):
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    endpoint = RdmaGroup(fs._link.group._access).connect(peer)
    with pytest.raises(LeaseRefused):
        endpoint.lane(lease=12345)
    with pytest.raises(ConnectionResetError, match="refused"):
        write(endpoint.lane(), copy, bytes(MIB))
    assert fs.get("/file") == data


def test_a_stopped_writer_is_cut_before_its_pages_are_reused(cluster, fs):
    until(lambda: not cluster.used())
    reading, writing = os.pipe()

    def stop_in_mid_write():
        lease, copy, peer = allocate(fs, MIB)
        lane = fs._link.group.endpoint(peer).lane(lease)
        write(lane, copy, bytes(MIB))
        os.write(writing, b"%d" % copy.stamp_page)
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(ConnectionError):
            write(lane, copy, bytes(MIB))

    writer = Child(stop_in_mid_write)
    try:
        writer.wait_until_stopped()
        until(lambda: not cluster.used())
        fs.put("/file", data := noise(MIB))
        assert first_copy(fs, "/file")[0].stamp_page == int(os.read(reading, 20))
    finally:
        was_refused = writer.succeeds()
        os.close(reading)
        os.close(writing)
    assert was_refused
    assert fs.get("/file") == data


def test_a_connect_has_a_deadline(cluster, fs, configure):
    fs.put("/file", noise(MIB))
    _, peer = first_copy(fs, "/file")
    configure("rdma", connect_timeout=0.5)
    cluster.datanodes[0].pause()
    with pytest.raises(TimeoutError, match=r"no RDMA connection within 0\.5 s"):
        RdmaGroup(Access(cluster.token, "", 60)).connect(peer)


@pytest.mark.parametrize("mode", ["passive", "active"])
def test_an_error_completion_reaches_its_caller_and_the_next_call_works(connect, mode):
    fs = connect(mode=mode)
    fs.put("/file", data := noise(MIB))
    copy, peer = first_copy(fs, "/file")
    lane = fs._link.group.endpoint(peer).lane()
    lane._grant = lane._grant._replace(key=lane._grant.key ^ 0x55)
    lane.release()
    with pytest.raises(ConnectionResetError, match="refused access"):
        fs._link.group.endpoint(peer).read(copy, 0, memoryview(bytearray(MIB)))
    assert fs.get("/file") == data


def test_a_dead_datanode_reaches_every_caller_and_its_successor_serves_them(cluster, connect):
    clients, (datanode,) = [], cluster.datanodes
    for mode in "passive", "active":
        clients.append(connect(mode=mode))
        clients[-1].put("/file", data := noise(MIB))
    copy, peer = first_copy(clients[0], "/file")
    endpoints = [fs._link.group.endpoint(peer) for fs in clients]
    lanes = [endpoint.lane() for endpoint in endpoints for _ in range(3)]

    def read_until_it_fails(lane):
        into = memoryview(bytearray(100))
        with contextlib.suppress(ConnectionError):
            while True:
                lane.begin_read(copy, 0, len(into), into)
                assert (lane.finish_read(into), into) == (True, data[:100])
                served.add(lane)
        return time.monotonic()

    served = set()
    with ThreadPoolExecutor(len(lanes)) as threads:
        failures = threads.map(read_until_it_fails, lanes)
        try:
            until(lambda: len(served) == len(lanes))
        finally:
            datanode.kill()
        killed = time.monotonic()
        assert max(failures) - killed < 15

    datanode.start()
    for fs, old in zip(clients, endpoints, strict=True):
        assert fs.get("/file") == data
        assert fs._link.group.endpoint(first_copy(fs, "/file")[1]) is not old
