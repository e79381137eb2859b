"""A cluster with standbys, in which each server has a host of its own in a `Network`."""

from crail.wire.addresses import DEFAULT_PORT
from tests.cluster import Member
from tests.faults import arbiter
from tests.faults.forking import ForkingGroup
from tests.process.namenodes import ReplicatedCluster


class HostedMember(Member):
    def __init__(self, cluster, role, name, options, environment=None):
        listen = f"{cluster.network.address(name)}:{DEFAULT_PORT}"
        options = {"name": name, "listen": listen, **options}
        super().__init__(cluster, role, name, options, environment)

    def start(self, wait=True):
        with self.cluster.network.on(self.name):
            return super().start(wait)


class HostedCluster(ReplicatedCluster):
    """Its NameNodes and its arbiter have disks that can lose power."""

    group_class = ForkingGroup

    def __init__(self, network, namenodes, **options):
        self.network = network
        super().__init__(0, namenodes, **options)

    @property
    def arbiter(self):
        return self.arbiter_disk.path / "arbiter"

    def link_to_arbiter(self, name):
        return self.directory / f"{name}.link"

    def start_namenodes(self, options):
        self.arbiter_disk = self.add_disk("16Mi")
        super().start_namenodes(options)

    def add_namenode(self, wait=True):
        name = "abc"[len(self.namenodes)]
        options = {"arbiter": self.arbiter, "arbiter_plugin": arbiter.PLUGIN, "disk": "256Mi"}
        environment = {"CRAIL_TEST_LINK": str(self.link_to_arbiter(name))}
        member = HostedMember(self, "namenode", name, options | self._options, environment)
        self.namenodes.append(member)
        return member.start(wait)

    def add_datanode(self, wait=True, **options):
        name = f"data{len(self.datanodes)}"
        self.datanodes.append(HostedMember(self, "datanode", name, {"location": name, **options}))
        return self.datanodes[-1].start(wait)
