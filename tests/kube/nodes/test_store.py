"""Media, local access, tokens and failures, with the operator in its pod."""

import re

import pytest

from crail_operator.api.objects import dig
from crail_operator.plan.pods import container_status
from tests.kube.nodes.client import Client
from tests.kube.nodes.cluster import all_ready, install_operator, on, power_cut
from tests.lab.kube import CHART, POLL, SYSTEM, CommandError
from tests.lab.objects import OWN_TOKEN, datanode, namenode, objectserver, token_secret
from tests.waiting import until


def servers(kube):
    pods = (kube.get(f"pod/demo-{kind}-0") for kind in ("namenode", "datanode"))
    return {
        pod["metadata"]["name"]: (pod["metadata"]["uid"], container_status(pod)["restartCount"])
        for pod in pods
    }


def test_local_access_a_full_arena_and_a_new_token(kube, hosts):
    kube.apply(
        token_secret("a token of my own\n"),
        namenode(storage={}, tokenSecretRef=OWN_TOKEN),
        datanode(capacity="256Mi", localAccess=True, placement=on(hosts[1])),
    )
    all_ready(kube)

    # The DataNode, and not the first client to touch them, pays for the arena's pages.
    script = "cd /sys/fs/cgroup; cat memory.stat || cat memory/memory.stat"
    charged = kube.kubectl("exec", "demo-datanode-0", "--", "sh", "-c", script)
    assert int(re.search(r"^shmem (\d+)", charged, re.MULTILINE)[1]) >= 256 << 20

    near, far = Client(kube, hosts[1], local_access=True), Client(kube, hosts[0])
    far.store()
    assert [name for name, moved in near.verify().items() if moved] == ["shm"]
    assert [name for name, moved in far.verify().items() if moved] == ["tcp"]

    with pytest.raises(CommandError, match=r"Errno 28"):
        far.run("for n in range(300): fs.put(f'/filler/{n}', bytes(1 << 20))")
    before, follower = servers(kube), Client(kube, hosts[2], token_file=True)
    assert {restarts for _, restarts in before.values()} == {0}

    kube.apply(token_secret("too short"))
    kube.await_reason("namenode/demo", "ShortToken", "fewer than 16")
    kube.apply(token_secret("another token of mine"))
    until(lambda: dig(kube.get("namenode/demo"), "status", "oldTokenUntil"), interval=POLL)
    # The kubelet would get round to this pod's Secret only after a minute or so.
    kube.kubectl("annotate", f"pod/client-{hosts[2]}", "refresh=now")
    far.verify()
    assert far.status()["tls"]

    kube.patch("namenode/demo", {"spec": {"tokenGraceSeconds": 0, "tls": False}})
    all_ready(kube)
    with pytest.raises(CommandError, match="PermissionError"):
        far.verify()
    follower.verify()
    assert not follower.status()["tls"]
    assert servers(kube) == before


def test_disk_members_survive_drains_and_an_ephemeral_cluster_starts_anew(kube, hosts):
    kube.apply(namenode(), datanode(medium="Disk", replicas=2, deletionPolicy="Delete"))
    all_ready(kube)
    client = Client(kube, hosts[0])
    client.store()

    home = kube.get("pod/demo-datanode-1")["spec"]["nodeName"]
    kube.kubectl("delete", "pod/demo-datanode-1")
    client.verify()
    assert kube.get("pod/demo-datanode-1")["spec"]["nodeName"] == home

    old_claim = kube.get("pvc/demo-datanode-0")["metadata"]["uid"]
    kube.patch("datanode/demo", {"spec": {"capacity": "48Mi"}})
    all_ready(kube)
    kube.kubectl("scale", "datanode/demo", "--replicas=1")
    all_ready(kube)
    client.verify()
    assert list(kube.items("pvc")) == ["demo-datanode-0"]
    assert kube.get("pvc/demo-datanode-0")["metadata"]["uid"] != old_claim

    kube.patch("namenode/demo", {"spec": {"replication": 1, "sync": "interval"}})
    kube.await_reason("namenode/demo", "Ephemeral", "all files would go with it")
    old_claim = kube.get("pvc/demo-datanode-0")["metadata"]["uid"]
    kube.kubectl("delete", "pod/demo-namenode-0")
    until(
        lambda: dig(kube.get("pvc/demo-datanode-0"), "metadata", "uid") not in (None, old_claim),
        what="a claim for the new cluster",
        interval=POLL,
    )
    all_ready(kube)
    assert client.run("print(fs.listdir('/'))") == "[]\n"
    client.store()


def test_a_lost_journal_is_never_replaced_by_an_empty_one(kube):
    kube.apply(namenode(storage={}))
    all_ready(kube, "namenode/demo")
    cluster_id = kube.get("namenode/demo")["status"]["clusterId"]
    kube.kubectl("delete", "pvc/demo-namenode-0", "pod/demo-namenode-0", "--wait=false")
    kube.await_reason("namenode/demo", "Failing", cluster_id)
    assert kube.get("namenode/demo")["status"]["clusterId"] == cluster_id


def test_an_empty_cluster_never_blocks_a_drain(kube, hosts):
    kube.apply(namenode(placement=on(hosts[2])), datanode(replicas=2, placement=on(hosts[2])))
    all_ready(kube)
    try:
        ours = "--pod-selector=crail.dev/cluster"
        kube.kubectl("drain", hosts[2], ours, "--delete-emptydir-data", "--timeout=90s")
        assert not kube.pods()
    finally:
        kube.kubectl("uncordon", hosts[2])


def leading_operator(lab):
    return lab.within(SYSTEM).get("lease/crail-operator")["spec"].get("holderIdentity")


@pytest.fixture
def hosts_with_leader_last(lab, hosts):
    """The operator has the chart's default replicas for this test."""

    def leaders_host():
        pods = lab.within(SYSTEM).items("pods")
        return len(pods) == 2 and dig(pods.get(leading_operator(lab)), "spec", "nodeName")

    install_operator(lab, None)
    last = until(leaders_host, timeout=60, what="a leader among two replicas", interval=POLL)
    yield sorted(hosts, key=lambda host: host == last)
    install_operator(lab, hosts[0])


def test_two_copies_and_the_operator_survive_a_power_cut(lab, kube, hosts_with_leader_last):
    hosts, first_leader = hosts_with_leader_last, leading_operator(lab)
    kube.apply(namenode(replication=2, placement=on(hosts[0])), datanode(replicas=3))
    all_ready(kube)
    client = Client(kube, hosts[0])
    client.store()
    (victim,) = (name for name, pod in kube.pods().items() if pod["spec"]["nodeName"] == hosts[2])
    volumes = lab.lab / hosts[2] / "var/lib/kubelet/pods" / kube.pods()[victim]["metadata"]["uid"]
    assert volumes.exists()

    with power_cut(lab, hosts[2]):
        until(
            lambda: leading_operator(lab) != first_leader,
            timeout=30,
            what="a new leader",
            interval=POLL,
        )
        until(
            lambda: dig(kube.get(f"pod/{victim}"), "spec", "nodeName") in hosts[:2],
            timeout=120,
            what=f"{victim} on another node",
            interval=POLL,
        )
        all_ready(kube)
        client.verify()
        until(lambda: not client.status()["under_replicated"], what="repair", interval=POLL)
        assert kube.get(f"crailnode/{hosts[2]}") is None

    ledger = until(lambda: dig(kube.get(f"crailnode/{hosts[2]}"), "status"), what="its return")
    assert (ledger["alive"], ledger["assignments"]) == (True, [])
    until(lambda: not volumes.exists(), what="the kubelet to clear the old pod away")
    status = client.status()
    live = sorted(member["name"] for member in status["datanodes"] if member["state"] == "live")
    assert live == sorted(kube.pods())
    assert not any(member["used"] for member in status["datanodes"] if member["state"] != "live")
    assert (status["missing"], status["under_replicated"]) == (0, 0)
    client.verify()


def test_objectservers_serve_hdf5_and_every_metric_that_the_chart_names_exists(kube, hosts):
    kube.apply(objectserver(replicas=2), datanode(), namenode())
    all_ready(kube, "datanode/demo", "objectserver/demo")
    client = Client(kube, hosts[0])
    opening = "from crail import h5\nwith h5.File('/run.h5', 'a') as f: "
    client.run(f"{opening}f['grid'] = list(range(100_000))")
    kube.kubectl("scale", "objectserver/demo", "--replicas=1")
    all_ready(kube, "objectserver/demo")
    assert client.run(f"{opening}print(f['grid'][:].sum())") == "4999950000\n"

    exposed = set()
    for where in (kube, kube.within(SYSTEM)):
        for pod in where.items("pods", "-l=app.kubernetes.io/managed-by").values():
            ports = pod["spec"]["containers"][0]["ports"]
            (port,) = (entry["containerPort"] for entry in ports if entry["name"] == "http")
            path = f"/api/v1/namespaces/{where.namespace}/pods/{pod['metadata']['name']}:{port}"
            text = kube.kubectl("get", "--raw", f"{path}/proxy/metrics")
            exposed |= set(re.findall(r"^(?:# TYPE )?(crail_\w+)", text, re.MULTILINE))

    parts = (f"--set=monitoring.{part}=true" for part in ("podMonitor", "alertRules", "dashboard"))
    rendered = kube.helm("template", CHART, "--kube-version=1.34.0", *parts)
    named = set(re.findall(r"\bcrail_\w+", rendered)) - {"crail_dev_cluster"}
    assert len(named) > 10
    assert named - exposed == set()
