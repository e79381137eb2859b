"""Resources are deleted and applied again, and every file comes back."""

from crail_operator.api.objects import controller_uid
from tests.kube.nodes.client import Client
from tests.kube.nodes.cluster import all_ready, members, uids
from tests.lab.kube import POLL
from tests.lab.objects import datanode, namenode
from tests.waiting import until

# What OpenShift would fill in: a user that the image does not know, in the group root.
ASSIGNED_IDS = {"runAsUser": 1000680000, "runAsGroup": 0, "fsGroup": 1000680000}


def test_files_outlast_replace_force_and_cascade_orphan(kube, hosts):
    ids = {"spec": {"securityContext": ASSIGNED_IDS}}
    durable = namenode(storage={}, podTemplate=ids), datanode(medium="Disk", podTemplate=ids)
    memory = datanode("memory", tier=1, podTemplate=ids)
    resources = "namenode/demo", "datanode/demo", "datanode/memory"
    kube.apply(*durable, memory)
    all_ready(kube, *resources)
    client = Client(kube, hosts[0])
    client.store()
    assert all(member["used"] for member in client.status()["datanodes"])

    kube.apply(*durable, verb=("replace", "--force"))
    all_ready(kube, *resources)
    client.verify()

    before = uids(members(kube))
    kube.kubectl("delete", "crail", "--all", "--cascade=orphan")
    kube.apply(*durable, memory)
    all_ready(kube, *resources)
    until(lambda: all(map(controller_uid, members(kube).values())), what="adoption", interval=POLL)
    assert uids(members(kube)) == before
    client.verify()
