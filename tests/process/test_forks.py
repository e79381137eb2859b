"""A child may be forked at any moment, whatever the parent's other threads are doing."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.net import forks
from crail.rpc.client import result_of
from crail.wire import calls
from crail.wire.framing import encode_result
from crail.wire.lazy import cached_attribute
from tests.data import MIB, noise
from tests.holdings import connections_to
from tests.stepping import succeeds_in_child
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORKS_FROM_THE_START = """
import faulthandler, os, sys, threading, time
import crail

def work(name):
    fs = crail.connect()
    fs.put(f"{sys.argv[1]}/{name}", bytes(100_000))
    assert fs.get(f"{sys.argv[1]}/{name}") == bytes(100_000)

thread, children = threading.Thread(target=work, args=("parent",)), []
thread.start()
while thread.is_alive() and len(children) < 10:
    time.sleep(0.005)
    if not (pid := os.fork()):
        faulthandler.dump_traceback_later(10, exit=True)
        work(len(children))
        os._exit(0)
    children.append(pid)
sys.exit(any([os.waitpid(pid, 0)[1] for pid in children]))
"""

IMPORTS_AFTER_CONNECTING = """
import sys
import crail

connect, home = crail.connect, sys.argv[1]
before = set(sys.modules)
for transport in "tcp", "auto":
    fs = connect(transport=transport)
    with fs.open(f"{home}/f", "wb") as file:
        file.write(bytes(200_000))
    fs.get(f"{home}/f"), fs.stat_many([home]), list(fs.walk(home)), fs.open_bag(home).read()
    fs.create_splits(home[1:], home, size="64Ki", delimiter=b"x")
    for split in fs.splits(home[1:]):
        with split:
            split.read()
    fs.remove_splits(home[1:])
print(*set(sys.modules) - before, end="")
"""


def run_program(cluster, program, *arguments):
    command, environment = [sys.executable, "-c", program, *arguments], cluster.environment
    return subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, timeout=120, check=True
    ).stdout


def test_a_child_works_if_it_is_forked_while_a_thread_first_uses_crail(calm_cluster, home):
    run_program(calm_cluster, FORKS_FROM_THE_START, home)


def test_no_fork_comes_while_a_replys_validator_is_built(monkeypatch):
    def stub() -> tuple[int, float]: ...

    def watched(shape):
        postponed.append(threading.get_ident() in forks._importing)
        return validator(shape)

    postponed, validator, call = [], calls.validator, calls.call(stub)
    monkeypatch.setattr(calls, "validator", watched)
    assert [result_of(call, encode_result((1, 2.0))) for _ in "ab"] == [(1, 2.0)] * 2
    assert postponed == [True]


def test_no_operation_imports_anything(calm_cluster, home):
    assert run_program(calm_cluster, IMPORTS_AFTER_CONNECTING, home) == b""


def test_a_child_computes_an_attribute_that_a_thread_of_its_parent_was_computing():
    parent, entered, forked = os.getpid(), threading.Event(), threading.Event()

    class Slow:
        @cached_attribute
        def pid(self):
            if os.getpid() == parent:
                entered.set()
                forked.wait()
            return os.getpid()

    def in_child():
        assert slow.pid == os.getpid()

    slow = Slow()
    with ThreadPoolExecutor(1) as thread:
        computed = thread.submit(lambda: slow.pid)
        entered.wait()
        try:
            assert succeeds_in_child(in_child)
        finally:
            forked.set()
    assert computed.result() == slow.pid == parent


def test_a_child_closes_the_connections_that_other_threads_were_using(make_cluster):
    cluster = make_cluster(1)
    fs, data, (datanode,) = cluster.connect(transport="tcp"), noise(MIB), cluster.datanodes
    fs.put("/f", data)
    file = fs.open("/f")

    def in_child():
        assert not connections_to(cluster.namenode) | connections_to(datanode)

    cluster.namenode.pause()
    datanode.pause()
    with ThreadPoolExecutor(8) as threads:
        reads = [threads.submit(file.pread, 10, 0) for _ in range(4)]
        stats = [threads.submit(fs.stat, "/f") for _ in range(4)]
        try:
            until(lambda: min(map(len, map(connections_to, [cluster.namenode, datanode]))) >= 4)
            assert succeeds_in_child(in_child)
        finally:
            cluster.namenode.resume()
            datanode.resume()
    assert [read.result() for read in reads] == [data[:10]] * 4
    assert [stat.result().size for stat in stats] == [MIB] * 4
