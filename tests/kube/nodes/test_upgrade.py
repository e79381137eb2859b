"""`helm upgrade` from the last release, whose servers speak an older protocol.

The release makes and fills three clusters, and one upgrade serves them all. Each test then looks
at a cluster of its own. Every block has one copy, so a replaced pod would show as a lost file.
"""

import contextlib
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from crail_operator.api.objects import controller_uid
from tests.kube.nodes.client import Client, all_ready, install_operator, stop_operator
from tests.lab import release
from tests.lab.kube import IMAGE, POLL, ROOT, CommandError, Kubernetes
from tests.lab.objects import datanode, namenode, objectserver
from tests.waiting import until

CLUSTERS = {
    "smallest": [namenode(), datanode(), objectserver()],
    "pinned-datanode": [
        namenode(storage={}),
        datanode(replicas=2, localAccess=True),
        datanode("pinned", image=release.IMAGE),
    ],
    "pinned-namenode": [namenode(image=release.IMAGE), datanode()],
}

WRITE_HDF5 = """
    from crail import h5
    with h5.File("/run.h5", "w") as f:
        f.create_dataset("fields/grid", data=list(range(300_000)), chunks=(50_000,))
        f["fields"].attrs["unit"] = "kelvin"
"""
CHECK_HDF5 = """
    from crail import h5
    with h5.File("/run.h5", "a") as f:
        assert f["fields/grid"][:].tolist() == list(range(300_000))
        assert f["fields"].attrs["unit"] == "kelvin"
        f["later"] = [1, 2, 3]
"""


class Cluster(NamedTuple):
    kube: Kubernetes
    old_client: Client
    uids: dict  # Of the members' pods, before the upgrade.


def members(kube):
    return kube.items("pods", "-l=crail.dev/cluster")


def uids(kube):
    return {name: pod["metadata"]["uid"] for name, pod in members(kube).items()}


def images(kube):
    return {pod["spec"]["containers"][0]["image"] for pod in members(kube).values()}


def resources(name):
    return [f"{each['kind']}/{each['metadata']['name']}" for each in CLUSTERS[name]]


@pytest.fixture(scope="module")
def upgraded(lab, hosts, release_tree):
    """The clusters by name, just after the upgrade. It leaves today's operator installed."""
    spaces = {name: lab.within(f"crail-test-{name}") for name in CLUSTERS}

    def fill(name):
        kube = spaces[name]
        lab.kubectl("create", "namespace", kube.namespace)
        kube.apply(*CLUSTERS[name])
        all_ready(kube, *resources(name))
        client = Client(kube, hosts[0], image=release.IMAGE)
        client.store()
        if name == "smallest":
            client.run(WRITE_HDF5)
        assert all(member["used"] for member in client.status()["datanodes"])
        assert images(kube) == {release.IMAGE}
        return Cluster(kube, client, uids(kube))

    try:
        stop_operator(lab)
        lab.helm("uninstall", "crail-operator")
        lab.kubectl("delete", "-f", ROOT / "crds")  # The release's chart brings its own.
        install_operator(lab, hosts[0], release.IMAGE, release_tree / "charts/crail-operator")
        with ThreadPoolExecutor() as pool:
            clusters = dict(zip(CLUSTERS, pool.map(fill, CLUSTERS), strict=True))
    finally:
        # The upgrade, as docs/install.md gives it. Other tests need it even if the above failed.
        lab.kubectl("apply", "-f", ROOT / "crds")
        with contextlib.suppress(CommandError):
            spaces["pinned-namenode"].patch("namenode/demo", {"spec": {"paused": True}})
        install_operator(lab, hosts[0])
    yield clusters
    for kube in spaces.values():
        print(kube.kubectl("get", "crail,pods,events", "-o=wide"))  # Shown if a test failed.
        kube.discard_namespace()


def assert_upgraded_in_place(upgraded, name, client_host, **client_options):
    """Waits for the new image and checks every byte. Returns a client of today's version."""
    kube, _, before = upgraded[name]
    # Until the new operator's first round, the conditions still say Ready from before.
    until(lambda: images(kube) == {IMAGE}, 180, "every member's new image", POLL)
    all_ready(kube, *resources(name))
    assert uids(kube) == before
    client = Client(kube, client_host, **client_options)
    client.verify()
    client.run("fs.put('/later', bytes(1 << 20))")
    return client


def test_one_copy_in_memory_and_an_ephemeral_journal_keep_every_file(upgraded, hosts):
    assert_upgraded_in_place(upgraded, "smallest", hosts[1]).run(CHECK_HDF5)
    assert not upgraded["smallest"].kube.items("events", "--field-selector=reason=VersionMismatch")


def test_the_clusters_took_turns_and_the_releases_claims_will_outlive_their_resource(upgraded):
    def restarts(name):
        kube = upgraded[name].kube
        kube.kubectl("wait", "--for=condition=Upgraded", "namenode/demo", "--timeout=3m")
        events = kube.items("events", "--field-selector=reason=ImageSet").values()
        return [event["eventTime"] for event in events]

    assert max(restarts("pinned-datanode")) < min(restarts("smallest"))
    kube = upgraded["pinned-datanode"].kube
    for kept in ("pvc/demo-namenode-0", "secret/demo-client"):
        assert controller_uid(kube.get(kept)) is None


def test_a_pinned_datanode_names_the_remedy_and_keeps_its_blocks(upgraded, hosts):
    kube = upgraded["pinned-datanode"].kube
    message = kube.await_reason("datanode/pinned", "VersionMismatch", "speaks protocol 1")
    assert release.IMAGE in message
    assert f"remove it, or set it to {IMAGE}" in message
    all_ready(kube)  # The other members do not wait for it.

    kube.patch("datanode/pinned", {"spec": {"image": None}})
    homes = {kube.get(f"pod/demo-datanode-{n}")["spec"]["nodeName"] for n in range(2)}
    home = max(homes)  # Not the first node, where the release's client has the name.
    client = assert_upgraded_in_place(upgraded, "pinned-datanode", home, local_access=True)
    assert client.verify()["shm"]
    kube.kubectl("scale", "namenode/demo", "--replicas=2")
    kube.await_reason("namenode/demo", "Ready", "2 of 2", timeout=150)
    assert_the_changelog_adopts_the_new_defaults(kube, client)


def assert_the_changelog_adopts_the_new_defaults(kube, client):
    def command(start):
        (found,) = re.findall(f"`({start} [^`]+)`", (ROOT / "CHANGELOG.md").read_text())
        return shlex.split(found.replace("NAME", "demo"))

    def namenode_arguments():
        pod = kube.get("pod/demo-namenode-0")
        return " ".join(pod["spec"]["containers"][0]["args"]) if pod else "--replication"

    kube.kubectl(*command("kubectl patch namenode")[1:])
    until(lambda: "--replication" not in namenode_arguments(), 90, "the new pod", POLL)
    assert "interval" not in namenode_arguments()
    all_ready(kube)
    client.run(f"import subprocess; subprocess.run({command('crail set -R')}, check=True)")
    copies = "print({len(set(block.locations)) for block in fs.locations('/data/11')})"
    until(lambda: client.run(copies).strip() == "{2}", 60, "two copies", POLL)
    client.verify()


def test_a_pinned_namenode_names_the_remedy_and_its_cluster_goes_on_serving(upgraded, hosts):
    kube, old_client, _ = upgraded["pinned-namenode"]
    kube.await_reason("namenode/demo", "VersionMismatch", "unset spec.paused")
    kube.patch("namenode/demo", {"spec": {"paused": False}})
    message = kube.await_reason("namenode/demo", "VersionMismatch", f"or set it to {IMAGE}")
    assert "and the server 1" in message
    kube.await_reason("datanode/demo", "Updating", "waiting for NameNode demo")
    assert images(kube) == {release.IMAGE}
    old_client.verify()

    kube.patch("namenode/demo", {"spec": {"image": None}})
    assert_upgraded_in_place(upgraded, "pinned-namenode", hosts[1])
