"""A cluster whose NameNodes share an arbiter's file."""

import shutil

from crail.net import sockets
from crail.rpc.channel import SocketChannel, shake_hands
from tests.cluster import Cluster, Member
from tests.waiting import until


class ReplicatedCluster(Cluster):
    """Its NameNodes are named a, b and c, and a leads at first."""

    def __init__(self, datanodes=0, namenodes=2, **options):
        self.namenodes, self._count = [], namenodes
        super().__init__(datanodes, **options)

    @property
    def arbiter(self):
        return self.directory / "arbiter"

    def start_namenodes(self, options):
        self._options = options
        self.namenode = self.add_namenode()
        for namenode in [self.add_namenode(wait=False) for _ in range(self._count - 1)]:
            namenode.wait()

    def add_namenode(self, wait=True, **options):
        name = "abcdef"[len(self.namenodes)]
        options = {"name": name, "arbiter": self.arbiter, **self._options, **options}
        self.namenodes.append(Member(self, "namenode", name, options))
        return self.namenodes[-1].start(wait)

    def note_address(self, namenode):
        addresses = [str(each.address) for each in self.namenodes]
        listening = ",".join(address for address in addresses if not address.endswith(":0"))
        self.url = self.environment["CRAIL_URL"] = f"crail://{listening}"

    def roles(self):
        return {namenode.name: namenode.role for namenode in self.status().namenodes}

    def wait_for_roles(self, **roles):
        until(lambda: self.roles() == roles)

    def leader(self):
        roles = self.roles()
        return next(each for each in self.namenodes if roles.get(each.name) == "leader")


def wipe(namenode):
    """Its volume is lost, and it gets an empty one."""
    if namenode.running:
        namenode.kill()
    shutil.rmtree(namenode.directory)
    return namenode


class ClusterWithFile(ReplicatedCluster):
    """Its servers take their token from one file."""

    def start_namenodes(self, options):
        self.file = self.directory / "token"
        self.write(self.token)
        self.environment = {"CRAIL_TOKEN_FILE": str(self.file)}
        super().start_namenodes(options)

    def write(self, *lines):
        self.file.write_text("\n".join(lines))

    @property
    def servers(self):
        return *self.namenodes, *self.datanodes, *self.objectservers

    def channels(self, token):
        """One to every server, and one more to a DataNode's unix socket."""
        connections = [sockets.connect(server.address, 20) for server in self.servers]
        connections.append(sockets.connect_unix(f"@crail/{self.datanodes[0].id}", 20))
        channels = list(map(SocketChannel, connections))
        for channel in channels:
            shake_hands(channel, token)
        return channels
