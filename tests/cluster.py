"""Real servers that a test can stop, kill and restart one by one."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import crail
from crail.client.admin import Admin
from crail.local.processes import ProcessGroup
from crail.wire.addresses import parse_address
from tests.disks import Disk
from tests.waiting import until


def flags(**options):
    named = ((f"--{name.replace('_', '-')}", value) for name, value in options.items())
    return [str(part) for pair in named for part in pair if part is not True]


class Member:
    """One server, across its restarts. It keeps its directory and its port.

    With the option `disk`, a size, its directory lies on a disk of its own that can lose power.
    """

    def __init__(self, cluster, role, name, options, environment=None):
        self.cluster, self.role, self.name = cluster, role, name
        self.options, self.environment = options, environment or {}
        self.disk = cluster.add_disk(options.pop("disk")) if "disk" in options else None
        home = self.disk.path if self.disk else cluster.directory
        self.directory = Path(options.pop("dir", home / name))
        self.log = cluster.directory / f"{name}.log"
        self.address = options.pop("listen", f"{cluster.host}:0")
        self.server = None

    def start(self, wait=True):
        own = {} if self.role == "objectserver" else {"dir": self.directory}
        command = [self.role, *flags(listen=self.address, **own, **self.options)]
        environment = self.cluster.environment | self.environment
        launcher = self.disk.launcher if self.disk else ()
        self.server = self.cluster.group.start(command, environment, self.log, launcher)
        return self.wait() if wait else self

    def wait(self):
        # Take only the port: it prints the host that it advertises, and may listen on another.
        port = self.server.wait_until_ready(120).port
        self.address = parse_address(str(self.address))._replace(port=port)
        if self.role == "namenode":
            self.cluster.note_address(self)
        return self

    @property
    def pid(self):
        return self.server.process.pid

    @property
    def running(self):
        return self.server.process.poll() is None

    @property
    def id(self):
        return self.status.id

    @property
    def status(self):
        return [m for m in self.cluster.status().datanodes if m.name == self.name][-1]

    def kill(self, number=signal.SIGKILL):
        self.server.process.send_signal(number)
        return self.server.process.wait(60)

    def restart(self):
        self.kill()
        return self.start()

    def cut_power(self):
        """Its host goes down, and keeps only what was synced. `start` then runs in a new boot."""
        self.kill()
        self.disk.cut_power()
        return self

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        until(lambda: is_stopped(self.pid), interval=0.002)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)


def is_stopped(pid):
    states = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
    try:
        return all(stat.rpartition(") ")[2][0] in "TZ" for stat in states)
    except (FileNotFoundError, ProcessLookupError):
        return False


class BackingServer(Member):
    """It listens on no port, and is ready once its directory has been listed."""

    def start(self, wait=True):
        command = [self.role, *flags(name=self.name, **self.options)]
        environment = self.cluster.environment | self.environment
        self.server = self.cluster.group.start(command, environment, self.log)
        return self.wait() if wait else self

    def wait(self):
        def is_ready():
            assert self.running, self.log.read_text()
            return (it := self.status) and self.name in it.servers and it.state == "ready"

        until(is_ready)
        return self

    @property
    def status(self):
        """That of its directory, or None."""
        found = self.cluster.status().backings
        return next((each for each in found if each.path == self.options["path"]), None)


class Cluster:
    """Keyword options become the NameNode's flags, and those in `each` every DataNode's."""

    group_class = ProcessGroup

    def __init__(self, datanodes=2, capacity="64Mi", each=None, host="127.0.0.1", **options):
        self.host = host
        self.directory = Path(tempfile.mkdtemp(prefix="crail-test-", dir="/dev/shm"))
        self.group = self.group_class(self.directory)
        self.token = secrets.token_hex(8)
        self.environment = {"CRAIL_TOKEN": self.token}
        self.datanodes, self.objectservers, self._clients, self._disks = [], [], [], []
        self.backings = []
        self._each = {"capacity": capacity, **(each or {})}
        try:
            self.start_namenodes(options)
            for datanode in [self.add_datanode(wait=False) for _ in range(datanodes)]:
                datanode.wait()
        except BaseException:
            self.close()
            raise

    def start_namenodes(self, options):
        self.namenode = Member(self, "namenode", "namenode", options).start()

    def note_address(self, namenode):
        self.url = self.environment["CRAIL_URL"] = namenode.address.url

    def add_datanode(self, wait=True, environment=None, **options):
        name = f"data{len(self.datanodes)}"
        options = {"name": name, "location": f"host{len(self.datanodes)}", **self._each, **options}
        self.datanodes.append(Member(self, "datanode", name, options, environment))
        return self.datanodes[-1].start(wait)

    def add_objectserver(self, wait=True, environment=None, **options):
        name = f"object{len(self.objectservers)}"
        self.objectservers.append(Member(self, "objectserver", name, options, environment))
        return self.objectservers[-1].start(wait)

    def add_backing(self, path, url, environment=None, wait=True, **options):
        name, options = f"backing{len(self.backings)}", {"path": path, "url": url, **options}
        self.backings.append(BackingServer(self, "backing", name, options, environment))
        return self.backings[-1].start(wait)

    def add_disk(self, size):
        self._disks.append(Disk(size))
        return self._disks[-1]

    def connect(self, **options):
        self._clients.append(crail.connect(**{"url": self.url, "token": self.token, **options}))
        return self._clients[-1]

    def admin(self):
        return Admin(self.url, self.token)

    def status(self):
        with self.admin() as admin:
            return admin.status()

    def used(self):
        return sum(member.used for member in self.status().datanodes)

    def wait_until_live(self):
        running = {datanode.name for datanode in self.datanodes if datanode.running}
        until(lambda: running <= {m.name for m in self.status().datanodes if m.state != "dead"})

    def cli(self, *arguments, **options):
        """Runs `crail` against this cluster."""
        return run_cli(*arguments, environment=self.environment, **options)

    def close(self):
        for client in self._clients:
            client.close()
        self.group.close()
        while self._disks:
            self._disks.pop().close()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            self.print_logs()
        self.close()

    def print_logs(self):
        for log in sorted(self.directory.glob("*.log")):
            print(f"--- {log.name}", *log.read_text().splitlines()[-30:], sep="\n")


def run_cli(*arguments, environment=None, text=True, **options):
    return subprocess.run(
        [sys.executable, "-m", "crail", *map(str, arguments)],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=text,
        timeout=120,
        **options,
    )
