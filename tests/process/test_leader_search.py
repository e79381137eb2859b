"""Clients and the other servers follow the lead, whatever address they were given."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail import h5
from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from crail.rpc.leader import LeaderFinder, NotLeading
from crail.wire.addresses import parse_url
from tests.data import MIB, noise
from tests.faults.proxy import Proxy
from tests.process.namenodes import ReplicatedCluster
from tests.waiting import until


@pytest.fixture(scope="module")
def pair():
    with ReplicatedCluster(1) as cluster:
        yield cluster


@pytest.fixture
def members(pair):
    """The leader and its standby."""
    until(lambda: sorted(pair.roles().values()) == ["leader", "standby"])
    leader = pair.leader()
    yield leader, next(each for each in pair.namenodes if each is not leader)
    pair.print_logs()
    for namenode in pair.namenodes:
        namenode.resume() if namenode.running else namenode.start()


def test_one_address_is_enough_even_if_it_is_a_standbys_or_goes_away(pair, members):
    leader, standby = members
    with Proxy(leader.address) as service:
        clients = [pair.connect(url=address.url) for address in (standby.address, service.address)]
        leader.kill(signal.SIGTERM)
        for fs in clients:
            fs.put("/moved", noise(MIB))
            assert fs.get("/moved") == noise(MIB)


def test_a_shared_transaction_and_a_large_write_outlast_a_frozen_leader(pair, members):
    pair.add_objectserver()
    values = {f"/many/{number}": noise(16_000) for number in range(600)}
    midway = threading.Barrier(3, action=members[0].pause, timeout=60)

    def peer(rank):
        file = h5.File("/run.h5", "a", client=pair.connect())
        with file, file.transaction("step", peers=2, rank=rank):
            file[f"before{rank}"] = range(50_000)
            midway.wait()
            file[f"after{rank}"] = range(50_000)

    fs = pair.connect()
    h5.File("/run.h5", "w", client=fs).close()
    with ThreadPoolExecutor() as threads:
        peers = [threads.submit(peer, rank) for rank in range(2)]
        midway.wait()
        fs.put_many(values)  # More than the frozen leader's socket takes.
        for each in peers:
            each.result()
    assert fs.get_many(values) == list(values.values())
    with h5.File("/run.h5", client=fs) as file:
        assert (file.version, [dataset[-1] for dataset in file.values()]) == (1, [49_999] * 4)


def test_a_slow_leader_is_waited_for_and_gets_no_repeated_call(pair, members, monkeypatch):
    with Proxy(members[0].address) as slow:
        fs, search = pair.connect(url=slow.address.url), LeaderFinder._search
        monkeypatch.setattr(LeaderFinder, "_search", lambda *a: (search(*a), slow.release()))
        monkeypatch.setattr(LeaderFinder, "connect", lambda *_: pytest.fail("it dialled again"))
        slow.hold()
        assert fs.stat("/").is_dir
        monkeypatch.undo()


def test_a_standby_is_not_greeted_anew_by_each_call_that_looks_for_a_leader(pair, members):
    standby, greetings = members[1].address, []
    finder = LeaderFinder(parse_url(standby.url), pair.token)

    def dial(address, seconds):
        if address != standby:
            raise ConnectionRefusedError
        with contextlib.closing(SocketChannel(sockets.connect(address, seconds))) as channel:
            greetings.append(shake_hands(channel, pair.token))
            finder.greeted(address, channel, greetings[-1])

    def is_greeted_again():
        before = len(greetings)
        with pytest.raises(NotLeading, match="does not lead"):
            finder.connect(dial, 10)
        return len(greetings) > before

    assert sum(is_greeted_again() for _ in range(200)) < 100
    until(is_greeted_again)


def test_commands_take_the_members_for_one_cluster_and_doctor_checks_each(pair, members):
    leader, standby = members
    assert f"standby, answers at {standby.address}" in pair.cli("doctor").stdout
    pair.connect().put("/old", b"")
    assert pair.cli("mv", f"{leader.address.url}/old", "/new").returncode == 0
    standby.kill()
    until(lambda: pair.roles()[standby.name] == "away")
    assert "the leader does not hear from it" in pair.cli("doctor").stdout
