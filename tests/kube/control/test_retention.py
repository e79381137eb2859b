"""What outlives a resource, and what comes back when it is deleted by mistake."""

import shlex
import signal

import pytest

from crail_operator.api.names import Kind
from crail_operator.api.objects import controller_uid, dig, is_deleting
from tests.kube.control.waits import crailnode, scheduled
from tests.lab.kube import POLL
from tests.lab.objects import datanode, namenode, node
from tests.waiting import until

CLUSTER = namenode(storage={}), datanode(medium="Disk")
DATA = "pvc,secrets"
EVERYTHING = f"{DATA},pods,services,pdb"


def objects(kube, kinds):
    """By kind and name, since a member's pod and claim share their name."""
    found = dig(kube.get(kinds), "items") or ()
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def identities(kube, kinds):
    found = objects(kube, kinds).items()
    return {key: each["metadata"]["uid"] for key, each in found if not is_deleting(each)}


def owners(kube, kinds):
    return {controller_uid(each) for each in objects(kube, kinds).values()}


def resource_uids(kube):
    return {each["metadata"]["uid"] for each in kube.get("crail")["items"]}


def set_policy(kube, policy, **more):
    for resource in ("namenode/demo", "datanode/demo"):
        kube.patch(resource, {"spec": {"deletionPolicy": policy, **more}})
    wanted = resource_uids(kube) if policy == "Delete" else {None}
    until(lambda: owners(kube, DATA) == wanted, what=f"the owners of {policy}", interval=POLL)


@pytest.fixture
def data(kube, operator):
    """The uids of a cluster's claims and Secrets. No volume binds, so its pods stay pending."""
    kube.apply(node("n1"), *CLUSTER)
    until(lambda: len(kube.items("pods")) == 2, timeout=60, what="both pods", interval=POLL)
    found = identities(kube, DATA)
    assert len(found) == 5
    return found


def test_claims_and_the_token_outlive_their_resource_unless_the_policy_is_delete(kube, data):
    def has_new_pods():
        return owners(kube, "pods") == resource_uids(kube)

    kube.apply(*CLUSTER, verb=("replace", "--force"))
    until(has_new_pods, timeout=60, what="pods of the new resources", interval=POLL)
    assert identities(kube, DATA) == data

    # They now have owners, as the release's have. Even a spec that cannot run must shed those.
    set_policy(kube, "Delete")
    set_policy(kube, "Retain", podTemplate={"spec": {"affinity": 7}})
    kube.await_reason("namenode/demo", "InvalidSpec")
    kube.kubectl("delete", "crail", "--all", "--cascade=foreground")
    assert identities(kube, DATA) == data

    kube.apply(*CLUSTER)
    set_policy(kube, "Delete")
    kube.kubectl("delete", "crail", "--all")
    until(lambda: not objects(kube, DATA), timeout=60, what="the data to go", interval=POLL)


def test_its_own_orphans_are_adopted_and_a_strangers_claim_is_not(kube, data):
    before = identities(kube, EVERYTHING)
    kube.kubectl("delete", "crail", "--all", "--cascade=orphan")
    assert owners(kube, EVERYTHING) == {None}
    kube.apply(*CLUSTER)
    adopted = resource_uids(kube)
    until(lambda: owners(kube, "pods,services,pdb") == adopted, what="adoption", interval=POLL)
    assert identities(kube, EVERYTHING) == before

    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    for resource in (datanode("other", medium="Disk"), namenode("other", storage={})):
        kind = resource["kind"].lower()
        resource["spec"]["deletionPolicy"] = "Delete"
        kube.apply(Kind.PersistentVolumeClaim.manifest({"name": f"other-{kind}-0"}, spec=spec))
        kube.apply(resource)
        message = kube.await_reason(f"{kind}/other", "NameInUse", "another name")
        assert "delete" not in message
        assert controller_uid(kube.get(f"pvc/other-{kind}-0")) is None

    kube.kubectl(*shlex.split(message.split("`")[1])[1:])
    until(lambda: kube.get("pod/other-namenode-0"), what="a pod on that claim", interval=POLL)


def test_a_deleted_secret_comes_back_as_it_was(kube, operator, data):
    def secrets():
        return {name: secret["data"] for name, secret in kube.items("secrets").items()}

    before, pods = secrets(), identities(kube, "pods")
    operator.stop(signal.SIGTERM)
    kube.kubectl("delete", "secret/demo-client")
    operator.start()
    until(lambda: secrets() == before, timeout=60, what="the client Secret", interval=POLL)
    kube.kubectl("delete", "secrets", "--all", "--wait=false")
    until(lambda: secrets() == before, timeout=60, what="the Secrets", interval=POLL)
    assert identities(kube, "pods") == pods


def test_delete_crail_all_stays_in_its_namespace(kube, operator):
    kube.apply(node("n1"), namenode(), datanode())
    scheduled(kube, 1)
    crailnode(kube, "n1")
    kube.patch("crailnode/n1", {"spec": {"slots": 3}})
    deleted = kube.kubectl("delete", "crail", "--all", "-o=name").split()
    assert sorted(deleted) == ["datanode.crail.dev/demo", "namenode.crail.dev/demo"]
    assert kube.get("crailnode/n1")["spec"]["slots"] == 3
