"""What the tests on real nodes do to the cluster, and ask of it."""

import contextlib

from crail_operator.api.objects import dig
from tests.lab.kube import CHART, IMAGE, POLL, SYSTEM
from tests.waiting import until


def on(host):
    return {"nodeSelector": {"kubernetes.io/hostname": host}}


def install_operator(kube, host, image=IMAGE, chart=CHART, settings=()):
    """Installs or upgrades the chart, and waits: for one pod on `host`, or else for the default."""
    pinned = ["replicas=1", rf"nodeSelector.kubernetes\.io/hostname={host}"] if host else []
    repository, _, tag = image.rpartition(":")
    kube.install(
        f"image.repository={repository}",
        f"image.tag={tag}",
        "deadNodeGraceSeconds=2",
        *pinned,
        *settings,
        chart=chart,
    )
    kube.within(SYSTEM).kubectl("rollout", "status", "deploy/crail-operator", "--timeout=3m")


def stop_operator(kube):
    """Stops the operator's pod while it has the rights to release its Lease for the next one."""
    system = kube.within(SYSTEM)
    system.kubectl("scale", "deploy/crail-operator", "--replicas=0")
    until(lambda: not system.items("pods"), what="the operator to stop", interval=POLL)


def all_ready(kube, *resources):
    for resource in resources or ("namenode/demo", "datanode/demo"):
        kube.await_reason(resource, "Ready", timeout=150)


def in_sync(kube, count):
    kube.await_reason("namenode/demo", "Ready", f"{count} of {count} members", timeout=150)


def leader(kube):
    return kube.get("lease/demo-namenode")["spec"]["holderIdentity"]


def homes(kube, component="datanode"):
    return {name: dig(pod, "spec", "nodeName") for name, pod in kube.pods(component).items()}


def members(kube):
    return kube.items("pods", "-l=crail.dev/cluster")


def uids(objects):
    return {each["metadata"]["uid"] for each in objects.values()}


@contextlib.contextmanager
def no_new_members(kube, host):
    kube.patch(f"crailnode/{host}", {"spec": {"unschedulable": True}})
    try:
        yield
    finally:
        kube.patch(f"crailnode/{host}", {"spec": {"unschedulable": False}})


@contextlib.contextmanager
def power_cut(lab, host):
    lab.control("stop-node", host)
    try:
        yield
    finally:
        lab.control("start-node", host)
