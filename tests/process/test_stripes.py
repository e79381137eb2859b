"""A long encrypted write is spread over several connections, where there are cores for that."""

import functools
import gc
import sys

import pytest

from crail.datanode.fence import WriteFence
from crail.endpoints import striped
from crail.endpoints.base import new_ticket
from crail.rpc import pool
from tests.cluster import Cluster
from tests.data import KIB, MIB, noise
from tests.faults.proxy import Proxy
from tests.holdings import connections_to
from tests.stepping import Stepper, interrupt, succeeds_in_child
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*never")


@pytest.fixture(scope="module")
def cluster(hosts):
    servers, clients = hosts
    with servers.entered():
        each = {"advertise": clients.ip}
        cluster = Cluster(1, "128Mi", each, servers.ip, block_size="64Ki", lease_time=1)
    address = cluster.datanodes[0].address
    with cluster, clients.entered(), Proxy(address, (clients.ip, address.port)) as cluster.relay:
        yield cluster


@pytest.fixture
def fs(cluster, monkeypatch):
    """Afterwards, no sender may be left, and no connection in use."""
    monkeypatch.setattr(striped, "usable_cpus", lambda: 4)
    monkeypatch.setattr(striped, "_STRIPE_AFTER_BYTES", 64 * KIB)
    with cluster.connect() as fs:
        yield fs
        gc.collect()
        pools = [each() for each in pool._pools.copy()]
        until(lambda: all(each.size == each.idle for each in pools if each))
    frames = sys._current_frames
    until(lambda: all(f.f_code.co_filename != striped.__file__ for f in frames().values()))


def test_it_uses_several_connections_and_outlasts_their_loss(cluster, fs):
    fs.put("/long", data := noise(6 * MIB))
    # The relay is in this process, so each counts twice.
    assert len(connections_to(cluster.datanodes[0])) == 2 * 3
    assert fs.get("/long") == data
    with fs.open("/long", "wb") as file:
        file.write(data[: 2 * MIB])
        cluster.relay.blocks_to_garble = 2
        file.write(data[2 * MIB : 4 * MIB])
        cluster.relay.cut()
        file.write(data[4 * MIB :])
    assert fs.get("/long") == data
    assert succeeds_in_child(lambda: fs.put("/childs", data))
    assert fs.get("/childs") == data


def test_it_may_be_interrupted_anywhere(fs):
    fs.put("/whole", data := noise(192 * KIB))
    stepper = Stepper(interrupt, only=["striped.py"])
    while stepper.goes_on:
        stepper.run(lambda: fs.put("/whole", data))
        assert fs.get("/whole") == data, stepper.place


def test_a_ticket_cuts_every_connection_of_its_write_and_no_other():
    fence, cut, first = WriteFence(lambda lease: True), [], new_ticket()
    tickets = [first, new_ticket(first), new_ticket(first), new_ticket()]
    for ticket in tickets:
        assert fence.admit(1, ticket, functools.partial(cut.append, ticket))
    fence.fence(1, first)
    assert cut == tickets[:3]
