"""One cluster gains a standby, meets each kind of loss, and gives its standby up again.

A job writes all the while, into a file that stays open. The operator, the job and the DataNode are
on the first node, whose power is never cut.
"""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crail.wire.leadership import Record
from crail_operator.api import names
from crail_operator.api.objects import annotation
from crail_operator.manifests.supporting import secret_text
from tests.kube.nodes.cluster import (
    all_ready,
    homes,
    in_sync,
    leader,
    no_new_members,
    on,
    power_cut,
    stop_operator,
    uids,
)
from tests.lab.kube import POLL, SYSTEM, CommandError
from tests.lab.objects import datanode, namenode
from tests.waiting import until

# For each line of input it makes one more change, and prints its longest wait since the last line.
JOB = """
import crail, itertools, select, sys, time
fs, longest = crail.connect(timeout=120), 0
with fs.open("/open", "wb") as file:
    file.write(bytes(3 << 20))
    for number in itertools.count():
        is_asked = select.select([sys.stdin], [], [], 0.05)[0]
        began = time.monotonic()
        with fs.open("/log", "ab") as log:
            log.write(b"%d " % number)
        longest = max(longest, time.monotonic() - began)
        if is_asked:
            assert fs.get("/log").split() == [b"%d" % each for each in range(number + 1)]
            if not sys.stdin.readline():
                break
            print(round(longest, 2), flush=True)
            longest = 0
assert fs.get("/open") == bytes(3 << 20)
"""
# It writes for longer than a leader may serve on one promise of its standby.
OUTLAST_A_PROMISE = """
import crail, time
fs, end = crail.connect(), time.monotonic() + 6
while time.monotonic() < end:
    fs.put("/meanwhile", b"x")
"""


class Job:
    def __init__(self, process):
        self._process = process

    def goes_on(self, after):
        """Checks that each of its changes took effect once, and that it can make another."""
        print(file=self._process.stdin, flush=True)
        print(f"longest wait {after}: {float(self._process.stdout.readline())} s")


@pytest.fixture(scope="module")
def kube(lab, hosts):
    with lab.temporary_namespace("failover") as kube:
        kube.apply(namenode(storage={}, placement=on(hosts[1])), datanode(placement=on(hosts[0])))
        all_ready(kube)
        with no_new_members(kube, hosts[0]):  # So the NameNodes keep to the other two.
            yield kube


@pytest.fixture(scope="module")
def job(kube, client, hosts):
    in_pod = "kubectl", "-n", kube.namespace, "exec", "-i", f"client-{hosts[0]}", "--"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        kube.command(*in_pod, "python3", "-c", JOB), env=kube.env, **pipes
    ) as run:
        (job := Job(run)).goes_on("at the start")
        yield job
    assert run.returncode == 0


def record(kube):
    return Record.from_json(annotation(kube.get("lease/demo-namenode"), names.RECORD))


def test_a_running_cluster_gains_a_standby(kube, job):
    kube.patch("namenode/demo", {"spec": {"replicas": 2, "placement": None}})
    in_sync(kube, 2)
    job.goes_on("with a new standby")
    assert len(set(homes(kube, "namenode").values())) == 2
    headings, row = (line.split() for line in kube.kubectl("get", "namenodes").splitlines())
    shown = dict(zip(headings, row, strict=True))
    assert (shown["LEADER"], shown["IN-SYNC"], shown["DEGRADED"]) == (leader(kube), "2", "False")
    address = kube.get(f"pod/{leader(kube)}")["status"]["podIP"]
    assert "\ncrail_namenode_leader 1" in kube.fetch(f"http://{address}:9070/metrics")


def test_a_rollout_hands_over_once(kube, job):
    before = record(kube)
    kube.patch("namenode/demo", {"spec": {"blockSize": "2Mi"}})
    in_sync(kube, 2)
    job.goes_on("in a rollout")
    assert record(kube).epoch == before.epoch + 1
    assert record(kube).leader != before.leader


def test_a_drain_hands_over_and_the_last_member_holds_the_next(kube, job):
    drain = "drain", "--pod-selector=crail.dev/ordinal", "--delete-emptydir-data"
    first, hosts = leader(kube), homes(kube, "namenode")
    try:
        kube.kubectl(*drain, hosts[first], "--timeout=60s")
        job.goes_on("in a drain")
        assert leader(kube) != first
        kube.kubectl("wait", "--for=condition=Degraded", "namenode/demo")
        with pytest.raises(CommandError, match="disruption budget"):
            kube.kubectl(*drain, hosts[leader(kube)], "--timeout=1s")
    finally:
        kube.kubectl("uncordon", *hosts.values())
    in_sync(kube, 2)


def test_a_pair_serves_while_the_api_server_is_down(lab, kube, job):
    secret, before = kube.get("secret/demo-client"), record(kube)
    variables = [f"{key}={secret_text(secret, key)}" for key in ("CRAIL_URL", "CRAIL_TOKEN")]
    lab.control("pause-api")
    try:
        kube.run("env", *variables, sys.executable, "-c", OUTLAST_A_PROMISE)
    finally:
        lab.control("resume-api")
    job.goes_on("with the API server down")
    assert record(kube) == before


def test_the_cluster_comes_back_after_a_power_cut_of_every_member(lab, kube, job, hosts):
    claims = uids(kube.items("pvc"))
    with ThreadPoolExecutor() as pool:
        for command in "stop-node", "start-node":
            list(pool.map(functools.partial(lab.control, command), hosts[1:]))
    job.goes_on("in a power cut of both")
    until(lambda: len(record(kube).in_sync) == 2, 90, "the standby", POLL)
    in_sync(kube, 2)
    assert uids(kube.items("pvc")) == claims


def test_the_leaders_node_loses_power_with_no_operator_running(lab, kube, job, client):
    stop_operator(lab)
    try:
        with power_cut(lab, homes(kube, "namenode")[leader(kube)]):
            client.verify()  # A new client, which knows only the Service.
            job.goes_on("when the leader's node lost power")
    finally:
        lab.within(SYSTEM).kubectl("scale", "deploy/crail-operator", "--replicas=1")
    until(lambda: len(record(kube).in_sync) == 2, 90, "the standby", POLL)
    in_sync(kube, 2)
    assert sorted(each["role"] for each in client.status()["namenodes"]) == ["leader", "standby"]


def test_scaling_down_takes_the_lead_from_the_member_that_goes(kube, job, client):
    if leader(kube) == "demo-namenode-0":
        kube.kubectl("delete", "pod/demo-namenode-0")
    kube.kubectl("scale", "namenode/demo", "--replicas=1")
    in_sync(kube, 1)
    job.goes_on("in a scale-down")
    assert list(kube.items("pvc")) == list(homes(kube, "namenode")) == ["demo-namenode-0"]
    until(lambda: len(client.status()["namenodes"]) == 1, what="a list of one", interval=POLL)
    client.verify()
