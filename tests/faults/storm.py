"""Real servers and clients under seeded faults, and the check of what they recorded."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from crail.client import fsck
from crail.wire.arena import data_offset, stamp_offset
from tests import disks, rot
from tests.cluster import Cluster
from tests.faults import contents, history, worker
from tests.faults.proxy import Proxy
from tests.waiting import until

ROOT = Path(__file__).parents[2]
# DataNodes advertise this address of the loopback range, at which their proxies listen.
PROXIED = "127.0.0.2"
# Options that add power cuts, on a machine that can make them.
POWER_CUTS = {"disk": "256Mi"} if disks.AVAILABLE else {}


@dataclass
class Report:
    faults: Counter
    outcomes: Counter
    violations: list


class Storm:
    """`pace` stretches every time for a slow machine. `rdma` is the servers' RDMA address.

    Further options are the NameNode's. With a `disk`, it and one DataNode lie on disks, whose
    hosts lose power.
    """

    keys = worker.KEYS
    evidence = None  # A directory that gets the logs and histories at the end.

    def __init__(self, seed, transports=("tcp", "shm"), workers=3, pace=1.0, rdma=None, **options):
        self.seed, self.transports, self.pace = seed, itertools.cycle(transports), pace
        self.dice, self.names = random.Random(seed), itertools.count()
        self.lengths = itertools.cycle([2.3, 1.3, 0.02, 0.2, 0.02, 0.2, 0.02])
        self.workers, self.worker_count = [], workers
        self.rdma = {"rdma": rdma} if rdma else {}
        self.faults = [self.kill_namenode, self.kill_datanode, self.kill_worker]
        self.faults += [self.stop_server, self.stop_worker, self.flip_bits]
        if not rdma:  # No proxy sees RDMA's traffic.
            self.faults += [self.cut, self.half_open, self.lose_replies, self.lose_replies]
        self.options = options
        if "disk" in options:
            self.faults += [self.cut_namenode_power, self.cut_datanode_power]

    def run(self, faults):
        self.capacity = self.capacity_for(faults)
        with contextlib.ExitStack() as stack:
            self.set_up(stack)
            stack.callback(self.keep_evidence)
            done = Counter()
            # Each round has every kind of fault, in another order.
            rounds = (self.dice.sample(self.faults, len(self.faults)) for _ in itertools.count())
            for fault in itertools.islice(itertools.chain.from_iterable(rounds), faults):
                self.strike(fault)
                done[fault.__name__] += 1
                self.wait_for_progress()
            self.end_faults()
            for process in self.workers:
                process.stdin.close()
            assert {process.wait(120 * self.pace) for process in self.workers} == {0}
            return self.check(done)

    def keep_evidence(self):
        if self.evidence:
            self.evidence.mkdir()
            for path in *self.logs(), *self.cluster.directory.glob("*.log"):
                shutil.copy(path, self.evidence)

    def capacity_for(self, faults):
        """The shared log only grows, so the arenas are sized to the run."""
        return f"{16 + faults // 4}Mi"

    def strike(self, fault):
        fault()

    def end_faults(self):
        """Waits for faults that run in the background. This storm has none."""

    def set_up(self, stack):
        times = {"lease_time": 1 * self.pace, "dead_time": 1.5 * self.pace}
        times["scrub_time"] = 5 * self.pace
        each = {"advertise": PROXIED, **self.rdma}
        options = {"replication": 2, "block_size": "64Ki", **times, **self.rdma, **self.options}
        self.cluster = cluster = stack.enter_context(Cluster(0, self.capacity, each, **options))
        self.front = stack.enter_context(Proxy(cluster.namenode.address))
        # The DataNodes' sessions suffer from cut connections too.
        self.proxied = {"CRAIL_URL": self.front.address.url}
        self.proxies = [self.front]
        media = {}, {}, ({"disk": self.options["disk"]} if "disk" in self.options else {})
        for datanode in [cluster.add_datanode(False, self.proxied, **each) for each in media]:
            proxy = Proxy(datanode.wait().address, (PROXIED, datanode.address.port))
            self.proxies.append(stack.enter_context(proxy))
        stack.callback(self.end_workers)
        self.workers += [self.start_worker(place) for place in range(self.worker_count)]
        self.wait_for_progress()

    def start_worker(self, place):
        return self.launch_worker("writer")

    def launch_worker(self, kind, pause=0.004, module=worker):
        name = f"{kind}-{next(self.names)}"
        log = self.cluster.directory / f"{name}.history"
        arguments = [name, self.seed, next(self.transports), 8 * self.pace, pause, log]
        return self.spawn([module.__name__, *map(str, arguments)])

    def spawn(self, command):
        environment = os.environ | self.cluster.environment | self.proxied
        command = [sys.executable, "-m", *command]
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.PIPE)

    def end_workers(self):
        for process in self.workers:
            process.kill()
            process.wait()
            process.stdin.close()

    def logs(self):
        return sorted(self.cluster.directory.glob("*.history"))

    def wait_for_progress(self):
        def logged():
            return sum(log.stat().st_size for log in self.cluster.directory.glob("writer*.history"))

        def has_got_on():
            self.hurry_writers()
            return logged() > goal

        goal = logged() + 12_000 / self.pace
        until(has_got_on, 120 * self.pace, "the workers to get on", interval=0.03)

    def hurry_writers(self):
        """Has the writers skip their pauses. Those of this storm hardly pause anyway."""

    def linger(self):
        """Lets a fault last. The longest waits outlast leases, sessions and a try's time-out."""
        time.sleep(self.pace * next(self.lengths))

    def kill_namenode(self):
        self.cluster.namenode.restart()

    def cut_namenode_power(self):
        with self.witness(100):
            self.cluster.namenode.cut_power().start()

    def cut_datanode_power(self):
        with self.witness(200_000, replication=1, location="host2"):
            self.cluster.datanodes[2].cut_power().start()

    def flip_bits(self):
        """Only one DataNode's memory rots, so every block keeps a good copy on another."""
        datanode = self.cluster.datanodes[0]
        with self.witness(200_000, location="host0") as (fs, path):
            # Mostly in the arena's first pages and their stamps, where the workers' files lie.
            data = data_offset(datanode.status.capacity)
            places = [data + self.dice.randrange(2 << 20) for _ in range(20)]
            places += [stamp_offset(self.dice.randrange(512)) for _ in range(5)]
            with contextlib.suppress(ValueError):  # It has no copy if the DataNode was away.
                places.append(rot.place_of(fs, datanode, path, self.dice.randrange(200_000))[0])
            for place in places:
                rot.flip(datanode, place, self.dice.randrange(8))

    @contextlib.contextmanager
    def witness(self, size, replication=None, location=None):
        """Writes a file just before a fault and reads it back, in parts, before any other can."""
        name = f"w{next(self.names)}"
        self.cluster.wait_until_live()
        with (
            self.cluster.connect(transport=next(self.transports), location=location) as fs,
            (self.cluster.directory / f"{name}.history").open("wb", buffering=0) as log,
        ):

            def write():
                fs.put(path, contents.of(label), replication=replication)

            def read():
                with fs.open(path) as file:
                    parts = [file.pread(30_000, at) for at in range(0, size, 30_000)]
                return {"label": contents.label_of(b"".join(parts))}

            witness, path = worker.Worker(name, 0, fs, log), f"/witness-{name}"
            label = f"{path} {name} {size}"
            witness.call("write", path, write, label=label)
            yield fs, path
            if witness.call("read", path, read):
                fs.remove(path)

    def kill_datanode(self):
        self.dice.choice(self.cluster.datanodes).restart()

    def kill_worker(self):
        process = self.workers[place := self.dice.randrange(self.worker_count)]
        process.kill()
        process.wait()
        process.stdin.close()
        self.workers[place] = self.start_worker(place)

    def stop_server(self):
        self.stop(self.dice.choice([self.cluster.namenode, *self.cluster.datanodes]).pid)

    def stop_worker(self):
        # A stopped worker keeps its leases unless its connections break too.
        self.stop(self.dice.choice(self.workers).pid, cut_off=self.dice.random() < 0.7)

    def stop(self, pid, cut_off=False):
        os.kill(pid, signal.SIGSTOP)
        if cut_off:
            self.front.cut()
        self.linger()
        os.kill(pid, signal.SIGCONT)

    def cut(self):
        self.dice.choice(self.proxies).cut()

    def half_open(self):
        proxy = self.dice.choice(self.proxies)
        proxy.hold()
        self.linger()
        self.dice.choice([proxy.release, proxy.release, proxy.cut])()

    def lose_replies(self):
        self.dice.choice([self.front, self.front, *self.proxies]).replies_to_lose += 4

    def check(self, faults):
        cluster, timeout = self.cluster, 120 * self.pace
        for proxy in self.proxies:
            proxy.replies_to_lose = 0
        cluster.wait_until_live()
        fs = cluster.connect(transport="tcp", timeout=timeout)
        with (cluster.directory / "last.history").open("wb", buffering=0) as log:
            last = worker.Worker("last", 0, fs, log)
            for key in self.keys:
                last.call("read", key, lambda key=key: {"label": contents.label_of(fs.get(key))})
        calls = history.load(self.logs())
        found = list(self.check_history(fs, calls))
        logs = cluster.directory.glob("*.log")
        found += [f"a traceback in {log.name}" for log in logs if "Traceback" in log.read_text()]
        if not found:
            until(lambda: cluster.status().under_replicated == 0, timeout, "every copy")
            found += [str(f) for f in fsck.check(fs, verify=True) if f.state == "damaged"]
            self.empty_store(fs)
            self.refill(fs, timeout)
        else:
            cluster.print_logs()
        return Report(faults, Counter(call.outcome for call in calls), found)

    def check_history(self, fs, calls):
        (appended,) = fs.get_many(["/log"])
        return history.violations(calls, contents.labels_in(appended or b""))

    def empty_store(self, fs):
        for name in fs.listdir("/"):
            fs.remove(name, recursive=True)

    def refill(self, fs, seconds):
        """Only filling the store shows that no page is stuck between used and free.

        A worker that died around a restart keeps its blocks until they are needed, as they are now.
        """

        def fits():
            try:
                with fs.open("/everything", "wb", replication=1) as file:
                    for _ in range(sum(m.capacity for m in self.cluster.status().datanodes) >> 20):
                        file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                return False
            return True

        self.cluster.wait_until_live()
        until(fits, seconds, "all space to return")
