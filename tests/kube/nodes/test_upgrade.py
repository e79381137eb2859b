"""`helm upgrade` from the last release, whose servers speak an older protocol.

The release makes and fills three clusters, and one upgrade serves them all. Each test then looks
at a cluster of its own. Every block has one copy, so a replaced pod would show as a lost file.
The last test goes on from there, and uses all the parts of the product together.
"""

import contextlib
import hashlib
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from crail_operator.api.objects import annotation, controller_uid, dig
from crail_operator.manifests.supporting import secret_text
from tests.kube.nodes import trainer
from tests.kube.nodes.client import Client
from tests.kube.nodes.cluster import (
    all_ready,
    homes,
    in_sync,
    install_operator,
    leader,
    members,
    no_new_members,
    on,
    power_cut,
    stop_operator,
    uids,
)
from tests.lab import release
from tests.lab.kube import IMAGE, POLL, ROOT, SYSTEM, CommandError, Kubernetes
from tests.lab.objects import OWN_TOKEN, backing, datanode, namenode, objectserver, token_secret
from tests.waiting import until

NEW_TOKEN = "the token after the upgrade"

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
JOB = """
apiVersion: batch/v1
kind: Job
metadata: {name: trainer}
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations: {crail.dev/near: "demo:/job"}
    spec:
      schedulingGates: [{name: crail.dev/placement}]
      restartPolicy: Never
      containers:
        - name: trainer
          volumeMounts: [{name: store, mountPath: /store, mountPropagation: HostToContainer}]
      volumes:
        - name: store
          csi:
            driver: csi.crail.dev
            volumeAttributes: {path: /job}
            nodePublishSecretRef: {name: demo-client}
"""


class Cluster(NamedTuple):
    kube: Kubernetes
    resources: list
    old_client: Client
    uids: set  # Of the members' pods, before the upgrade.


def manifests(hosts):
    return {
        "durable": [
            namenode(storage={}, placement=on(hosts[1])),
            datanode(replicas=3, capacity="128Mi", localAccess=True),
        ],
        "pinned": [
            namenode(image=release.IMAGE),
            datanode(),
            datanode("pinned", image=release.IMAGE),
        ],
        "smallest": [namenode(), datanode(), objectserver()],
    }


def images(kube):
    return {pod["spec"]["containers"][0]["image"] for pod in members(kube).values()}


def documented(page, start):
    """The one command on a page of the manual that begins so."""
    (found,) = re.findall(f"(?:^|`)({start}[^`\n]*)", (ROOT / page).read_text(), re.MULTILINE)
    return shlex.split(found.replace("NAME", "demo"))


def follow(kube, page, start, *options):
    kube.run("env", f"--chdir={ROOT}", *documented(page, start), *options)


@pytest.fixture(scope="module")
def upgraded(lab, hosts, release_tree):
    """The clusters by name, just after the upgrade. It leaves today's operator installed."""

    def fill(name):
        kube, wanted = spaces[name], manifests(hosts)[name]
        resources = [f"{each['kind']}/{each['metadata']['name']}" for each in wanted]
        kube.apply(*wanted)
        all_ready(kube, *resources)
        client = Client(kube, hosts[0], image=release.IMAGE)
        client.store()
        if name == "smallest":
            client.run(WRITE_HDF5)
        assert all(member["used"] for member in client.status()["datanodes"])
        assert images(kube) == {release.IMAGE}
        return Cluster(kube, resources, client, uids(members(kube)))

    with contextlib.ExitStack() as stack:
        # Other tests need today's CRDs and operator, whatever fails here.
        stack.callback(install_operator, lab, hosts[0])
        stack.callback(lab.kubectl, "apply", "-f", ROOT / "crds")
        spaces = {
            name: stack.enter_context(lab.temporary_namespace(name)) for name in manifests(hosts)
        }
        stop_operator(lab)
        lab.helm("uninstall", "crail-operator")
        lab.kubectl("delete", "-f", ROOT / "crds")  # The release's chart brings its own.
        install_operator(lab, hosts[0], release.IMAGE, release_tree / "charts/crail-operator")
        with ThreadPoolExecutor() as pool:
            clusters = dict(zip(spaces, pool.map(fill, spaces), strict=True))

        follow(lab, "CHANGELOG.md", "kubectl apply -f crds")
        spaces["pinned"].patch("namenode/demo", {"spec": {"paused": True}})
        tag = IMAGE.rpartition(":")[2]
        follow(lab, "docs/install.md", "helm upgrade crail-operator", f"--set=image.tag={tag}")
        assert json.loads(lab.helm("get", "values", "crail-operator", "-o=json"))["nodeSelector"]
        yield clusters


def assert_upgraded_in_place(cluster, host, **client_options):
    """Waits for the new image and checks every byte. Returns a client of today's version."""
    kube = cluster.kube
    # Until the new operator's first round, the conditions still say Ready from before.
    until(lambda: images(kube) == {IMAGE}, 180, "every member's new image", POLL)
    all_ready(kube, *cluster.resources)
    assert uids(members(kube)) == cluster.uids
    with pytest.raises(CommandError, match="protocol"):
        cluster.old_client.verify()
    cluster.old_client.delete()
    client = Client(kube, host, **client_options)
    client.verify()
    client.run("fs.put('/later', bytes(1 << 20))")
    return client


def test_one_copy_in_memory_and_an_ephemeral_journal_keep_every_file(upgraded, hosts):
    assert_upgraded_in_place(upgraded["smallest"], hosts[0]).run(CHECK_HDF5)
    assert not upgraded["smallest"].kube.events("VersionMismatch")


def test_the_clusters_took_turns_and_the_releases_claims_will_outlive_their_resource(upgraded):
    def restarts(name):
        kube = upgraded[name].kube
        kube.kubectl("wait", "--for=condition=Upgraded", "namenode/demo", "--timeout=3m")
        events = kube.items("events", "--field-selector=reason=ImageSet").values()
        return [event["eventTime"] for event in events]

    assert max(restarts("durable")) < min(restarts("smallest"))
    for kept in ("pvc/demo-namenode-0", "secret/demo-client"):
        assert controller_uid(upgraded["durable"].kube.get(kept)) is None


def test_pinned_images_name_the_remedy_and_lose_nothing(upgraded, hosts):
    cluster = upgraded["pinned"]
    kube = cluster.kube
    kube.await_reason("namenode/demo", "VersionMismatch", "unset spec.paused")
    kube.patch("namenode/demo", {"spec": {"paused": False}})
    message = kube.await_reason("namenode/demo", "VersionMismatch", f"or set it to {IMAGE}")
    assert "and the server 1" in message
    kube.await_reason("datanode/demo", "Updating", "waiting for NameNode demo")
    assert images(kube) == {release.IMAGE}
    cluster.old_client.verify()

    kube.patch("namenode/demo", {"spec": {"image": None}})
    message = kube.await_reason("datanode/pinned", "VersionMismatch", "speaks protocol 1")
    assert release.IMAGE in message
    assert f"remove it, or set it to {IMAGE}" in message
    all_ready(kube)  # The other members do not wait for it.

    kube.patch("datanode/pinned", {"spec": {"image": None}})
    assert_upgraded_in_place(cluster, hosts[0])


class Job:
    """trainer.py, on a volume."""

    def __init__(self, kube):
        self._kube = kube
        job = yaml.safe_load(JOB)
        command = ["python3", "-c", Path(trainer.__file__).read_text()]
        job["spec"]["template"]["spec"]["containers"][0] |= {"image": IMAGE, "command": command}
        kube.apply(job)
        until(lambda: dig(kube.get("job/trainer"), "status", "ready"), 120, "the Job", POLL)
        (self.pod,) = kube.items("pods", "-l=job-name=trainer").values()
        self.name = self.pod["metadata"]["name"]

    def log(self):
        return self._kube.kubectl("logs", self.name)

    def steps(self):
        log = self.log()
        assert "Traceback" not in log, log[-2000:]
        return len(log.splitlines())

    def goes_on(self):
        before = self.steps()
        until(lambda: self.steps() > before + 1, what="a whole step", interval=POLL)


def adopt_the_new_defaults_with_a_standby(kube, client):
    follow(kube, "CHANGELOG.md", "kubectl patch namenode", f"--namespace={kube.namespace}")
    kube.patch("namenode/demo", {"spec": {"replicas": 2, "placement": None}})
    in_sync(kube, 2)
    for pod in kube.pods("namenode").values():
        assert not re.search("--replication|interval", str(pod["spec"]["containers"][0]["args"]))
    client.crail(*documented("CHANGELOG.md", "crail set -R")[1:])
    await_two_copies(client)


def await_two_copies(client):
    copies = """
        blocks = [block for n in range(4, 12) for block in fs.locations(f"/data/{n}")]
        print({len(set(block.locations)) for block in blocks})
    """
    until(lambda: client.run(copies).strip() == "{2}", 60, "two copies", POLL)


def end_the_old_token(kube, job):
    """Waits until the Job's mount has the new one."""
    system, host = kube.within(SYSTEM), job.pod["spec"]["nodeName"]
    pods = system.items("pods", f"--field-selector=spec.nodeName={host}")
    (driver,) = (name for name in pods if "-csi-" in name)
    search = "sh", "-c", 'grep -rls "$0" /run/crail-csi || true', NEW_TOKEN

    def mount_has_it():
        # The kubelet would get round to this pod only after a minute or so.
        kube.kubectl("annotate", "pod", job.name, "--overwrite", f"steps={job.steps()}")
        return system.kubectl("exec", driver, "--", *search)

    until(mount_has_it, what="the mount's new token", interval=1)
    kube.patch("namenode/demo", {"spec": {"tokenGraceSeconds": 0}})


def assert_every_byte_is_right(client, bucket, steps):
    expected = {f"shards/{n}": trainer.shard(n) for n in range(trainer.SHARDS)}
    for step in range(steps):
        data = trainer.checkpoint(step, trainer.FEATURES, trainer.shard(step % trainer.SHARDS))
        expected[f"checkpoints/{step}"] = expected["checkpoints/latest"] = data
    digests = {key: hashlib.sha256(data).hexdigest() for key, data in expected.items()}

    client.crail("persist", "/job/bucket")
    assert {key: hashlib.sha256(bucket.get(key)).hexdigest() for key in bucket.names()} == digests
    stored = client.run("""
        from hashlib import sha256
        paths = [path for path, stat in fs.walk("/job/bucket") if stat.size]
        print(json.dumps({path: sha256(fs.get(path)).hexdigest() for path in paths}))
    """)
    assert json.loads(stored) == {f"/job/bucket/{key}": each for key, each in digests.items()}
    client.verify()
    client.crail("fsck")


def test_a_job_outlasts_a_power_cut_a_drain_and_a_new_token_at_once(lab, upgraded, hosts, bucket):
    home, cut, drained = hosts
    for name in ("pinned", "smallest"):
        upgraded[name].kube.discard_namespace()  # An ephemeral journal would hold the drain.
    kube = upgraded["durable"].kube
    client = assert_upgraded_in_place(upgraded["durable"], home, local_access=True)
    assert client.verify()["shm"]

    # The NameNodes and the backing servers all begin on the two nodes that will go.
    follow(lab, "docs/volume.md", "helm upgrade crail-operator")
    for number in range(trainer.SHARDS):
        bucket.put(f"shards/{number}", trainer.shard(number))
    source = {"url": f"s3://{bucket.name}", "secretRef": {"name": "bucket-keys"}, "writeBack": True}
    with no_new_members(kube, home):
        kube.apply(bucket.secret(), backing(path="/job/bucket", replicas=2, **source))
        adopt_the_new_defaults_with_a_standby(kube, client)
        all_ready(kube, "backing/demo")
    assert homes(kube, "namenode")[leader(kube)] == cut
    assert sorted(homes(kube).values()) == hosts
    client.run(f"""
        features = random.Random("features").randbytes({len(trainer.FEATURES)})
        crail.connect(location="{home}").put("/job/features", features, replication=1)
    """)

    job = Job(kube)
    assert annotation(job.pod, "crail.dev/preferred-node") == job.pod["spec"]["nodeName"] == home
    assert f"prefers {home}, which holds 100% of demo:/job" in kube.events("Placed")
    job.goes_on()

    drain = "drain", drained, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=4m"
    try:
        with power_cut(lab, cut):
            kube.apply(token_secret(NEW_TOKEN))
            kube.patch("namenode/demo", {"spec": {"tokenSecretRef": OWN_TOKEN}})
            kube.kubectl(*drain)
            job.goes_on()
            assert homes(kube, "namenode")[leader(kube)] == home

            def clients_token():
                return secret_text(kube.get("secret/demo-client"), "CRAIL_TOKEN")

            until(lambda: clients_token() == NEW_TOKEN, 120, "the clients' new token", POLL)
            end_the_old_token(kube, job)
    finally:
        kube.kubectl("uncordon", drained)
        print(job.log())
    in_sync(kube, 2)
    all_ready(kube, "datanode/demo", "backing/demo")
    with pytest.raises(CommandError, match="PermissionError"):
        client.verify()
    job.goes_on()

    client = Client(kube, drained)
    client.run("fs.put('/job/stop', b'')")
    kube.kubectl("wait", "--for=condition=Complete", "job/trainer", "--timeout=1m")
    assert_every_byte_is_right(client, bucket, job.steps())
    await_two_copies(client)
    kube.kubectl("wait", "--for=condition=Degraded=False", "namenode/demo", "--timeout=1m")
    kube.kubectl("delete", "job/trainer", "--cascade=foreground")  # While it still has its driver.
