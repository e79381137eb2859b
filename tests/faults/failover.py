"""The storm for two or three NameNodes, each server and client on a host of its own.

Half of the faults strike a cluster that is whole, which must serve without any one NameNode. The
others come on the heels of the last one, in the middle of a takeover or of catching up.

A cluster mostly waits for a time-out, and calls that are made meanwhile would only use up the CPU
that other clusters need. So the workers idle along, and go flat out as a fault strikes and heals.
"""

import contextlib
import fcntl
import itertools
import signal
import sys
import termios
import time

from crail.wire.leadership import Record
from tests.faults import arbiter
from tests.faults.hosts import HostedCluster
from tests.faults.network import Network
from tests.faults.storm import Storm
from tests.process.namenodes import wipe
from tests.waiting import until

DATANODES = ("data0", "data1", "data2")
WRITERS = ("writer0", "writer1")
READER = "reader"


class FailoverStorm(Storm):
    """Further options are the NameNodes'. Without any, every server has its default settings."""

    # The hosts that have a worker each, and any further ones.
    clients, others = (*WRITERS, READER), ()

    def __init__(self, seed, namenodes, **options):
        super().__init__(seed, ("tcp",), len(self.clients), **options)
        self.namenode_count = namenodes
        # Seconds that faults last: around PROMISE and the two silences of replication/timing.py.
        self.lengths = itertools.cycle([5, 0.05, 1.5, 3.5, 0.3, 4.1, 0.05, 0.3])
        self.faults = [
            *(self.kill_leader, self.stop_leader, self.hand_over, self.wipe_leader),
            *(self.kill_standby, self.stop_standby, self.end_standby, self.wipe_standby),
            *(self.cut_leader_power, self.cut_standby_power, self.cut_all_power),
            *(self.isolate_leader, self.part_namenodes, self.part_others, self.part_at_random),
            *(self.part_arbiter, self.lose_record, self.kill_datanode, self.kill_worker),
        ]

    def set_up(self, stack):
        self.hosts = [*"abc"[: self.namenode_count], *DATANODES, *self.clients, *self.others]
        self.network = stack.enter_context(Network(self.hosts))
        cluster = HostedCluster(self.network, self.namenode_count, **self.options)
        self.cluster = stack.enter_context(cluster)
        self.proxies, self.proxied = [], {}
        for medium in {}, {}, {"disk": "256Mi"}:
            cluster.add_datanode(wait=False, capacity=self.capacity, **medium)
        for datanode in cluster.datanodes:
            datanode.wait()
        self.admin = stack.enter_context(cluster.admin())
        self.first_record = cluster.arbiter.read_text()
        self.prepare(stack)
        stack.callback(self.end_workers)
        self.workers += [self.start_worker(place) for place in range(self.worker_count)]
        self.wait_for_progress()

    def prepare(self, stack):
        """A subclass starts here what its workers need."""

    def start_worker(self, place):
        """A writer soon gives a deposed leader up. Only a reader stays to be misled."""
        host = self.clients[place]
        with self.network.on(host):
            return self.launch_worker(host, pause=0.05 if host == READER else 0.25)

    def spawn(self, command):
        log = self.cluster.directory / "workers.log"
        return self.cluster.group.fork(command, self.cluster.environment, log).process

    def hurry_writers(self):
        hurry(self.workers[: len(WRITERS)], 3)

    def strike(self, fault):
        self.is_whole = self.dice.random() < 0.5
        if self.is_whole:
            self.wait_until_whole()
        hurry(self.workers, 8)
        time.sleep(self.dice.uniform(0, 0.01))
        fault()

    def wait_until_whole(self):
        def is_whole():
            assert all(each.running for each in self.cluster.namenodes), "a NameNode has exited"
            with contextlib.suppress(TimeoutError):
                roles = sorted(each.role for each in self.admin.status().namenodes)
                return roles == ["leader", *["standby"] * (self.namenode_count - 1)]

        until(is_whole, 120, "every NameNode to be in sync", interval=0.1)
        self.is_whole = True

    def record(self):
        with contextlib.suppress(FileNotFoundError):
            return Record.from_json(self.cluster.arbiter.read_text())

    def leader(self):
        """The last that the arbiter has named, whether it serves yet or not."""
        record = until(lambda: (found := self.record()) and found.leader and found)
        return self.cluster.namenodes["abc".index(record.member(record.leader).name)]

    def standby(self):
        leader = self.leader()
        return self.dice.choice([each for each in self.cluster.namenodes if each is not leader])

    def outlast(self):
        """Waits while one NameNode is lost: usually until the others have served without it."""
        if self.is_whole and self.dice.random() < 0.7:
            self.wait_for_progress()
        else:
            self.linger()

    def kill_leader(self):
        self.end(self.leader(), signal.SIGKILL)

    def kill_standby(self):
        self.end(self.standby(), signal.SIGKILL)

    def hand_over(self):
        self.end(self.leader(), signal.SIGTERM)

    def end_standby(self):
        self.end(self.standby(), signal.SIGTERM)

    def end(self, namenode, number):
        assert namenode.kill(number) in (0, -number)
        self.outlast()
        namenode.start(wait=False)

    def stop_leader(self):
        self.freeze(self.leader())

    def stop_standby(self):
        self.freeze(self.standby())

    def freeze(self, namenode):
        namenode.pause()
        self.outlast()
        namenode.resume()

    def wipe_leader(self):
        self.lose_volume(self.leader)

    def wipe_standby(self):
        self.lose_volume(self.standby)

    def lose_volume(self, choose):
        # Otherwise it might have the only journal that is in sync.
        self.wait_until_whole()
        wipe(choose()).start(wait=False)

    def cut_leader_power(self):
        self.cut_power(self.leader())

    def cut_standby_power(self):
        self.cut_power(self.standby())

    def cut_power(self, namenode):
        """A host without power does not even reset its connections."""
        with self.network.dropping(both_ways([namenode.name], self.hosts)):
            namenode.cut_power()
            self.outlast()
        namenode.start(wait=False)

    def cut_all_power(self):
        """The DataNodes in memory are spared, since nothing is promised of them."""
        servers = [*self.cluster.namenodes, self.cluster.datanodes[2]]
        for server in servers:
            server.server.process.kill()
        for server in servers:
            server.cut_power()
        self.cluster.arbiter_disk.cut_power()
        for server in self.dice.sample(servers, len(servers)):
            server.start(wait=False)

    def isolate_leader(self):
        """It keeps the reader and a DataNode, while the others go on without it."""
        self.wait_until_whole()
        leader = self.leader().name
        island = [leader, READER, self.dice.choice(DATANODES)]
        # The reader may reach all that it needs, apart from the next leader.
        links = both_ways([leader], set(self.hosts) - set(island))
        links += both_ways(island[1:], set("abc") & set(self.hosts) - {leader})
        with self.network.dropping(links), self.arbiter_broken([leader], "requests"):
            self.wait_for_progress()

    def part_namenodes(self):
        link = self.dice.sample([self.leader().name, self.standby().name], 2)
        with self.network.dropping([tuple(link)]):
            self.outlast()

    def part_others(self):
        """One way between the leader and some of the clients and DataNodes."""
        leader, others = self.leader().name, self.hosts[self.namenode_count :]
        links = [tuple(self.dice.sample([leader, host], 2)) for host in self.dice.sample(others, 3)]
        with self.network.dropping(links):
            self.linger()

    def part_at_random(self):
        pairs = itertools.permutations(self.hosts, 2)
        names = [each.name for each in self.cluster.namenodes if self.dice.random() < 0.4]
        with (
            self.network.dropping([pair for pair in pairs if self.dice.random() < 0.25]),
            self.arbiter_broken(names, self.dice.choice(arbiter.BREAKS)),
        ):
            self.linger()

    def part_arbiter(self):
        """The NameNodes lose each other too, so that they all want to swap the record."""
        names = [each.name for each in self.cluster.namenodes]
        leader, how = self.leader().name, self.dice.choice(arbiter.BREAKS)
        with self.arbiter_broken(self.dice.choice([names, [leader]]), how):
            with self.network.dropping(both_ways([leader], names)):
                time.sleep(self.dice.uniform(3, 5))
            time.sleep(self.dice.random())

    @contextlib.contextmanager
    def arbiter_broken(self, names, how):
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.enter_context(arbiter.broken(self.cluster.link_to_arbiter(name), how))
            yield

    def lose_record(self):
        """It is deleted, or restored from a backup."""
        self.wait_until_whole()
        path, serial = self.cluster.arbiter, self.record().serial
        if self.dice.random() < 0.5:
            path.unlink()
        else:
            (backup := path.with_name("backup")).write_text(self.first_record)
            self.cluster.arbiter_disk.sync()
            backup.replace(path)
        # Until the record is back, the loss of a journal is a second fault, and needs an admin.
        until(lambda: (now := self.record()) and now.leader and now.serial >= serial)

    def kill_datanode(self):
        datanode = self.dice.choice(self.cluster.datanodes)
        datanode.kill()
        datanode.start(wait=False)

    def check(self, faults):
        self.wait_until_whole()
        return super().check(faults)


def hurry(workers, steps):
    """Has each worker take this many steps without a pause, counting any that it still owes."""
    for process in workers:
        assert process.poll() is None, "a worker has exited"
        owed = int.from_bytes(fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4)), sys.byteorder)
        process.stdin.write(bytes(max(0, steps - owed)))


def both_ways(some, others):
    return [link for a in some for b in others if a != b for link in ((a, b), (b, a))]
