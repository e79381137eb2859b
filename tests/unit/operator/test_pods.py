import pytest

from crail_operator.api.names import Kind
from crail_operator.manifests.merge import merge
from crail_operator.manifests.pods import RDMA_PYTHON, main_container
from tests.lab.objects import VF, datanode, namenode, objectserver
from tests.unit.operator.views import template


def in_container(**fields):
    return {"spec": {"containers": [{"name": "crail", **fields}]}}


def test_a_merge_goes_by_key_and_can_delete():
    base = {
        "env": [{"name": "A", "value": "1"}, {"name": "B"}],
        "args": ["x"],
        "old": 1,
        "m": {"a": 1},
    }
    patch = {
        "env": [{"name": "A", "value": "2"}, {"name": "B", "$patch": "delete"}, {"name": "C"}],
        "args": ["y"],
        "old": None,
        "m": {"$patch": "replace", "b": 2},
    }
    expected = {"env": [{"name": "A", "value": "2"}, {"name": "C"}], "args": ["y"], "m": {"b": 2}}
    assert merge(base, patch) == expected
    assert base["env"][0]["value"] == "1"


def test_a_pod_template_cannot_take_away_a_members_identity_or_its_pin():
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [z]}]} for z in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    overrides = {
        "metadata": {"name": "mine", "labels": {"team": "a", "crail.dev/cluster": "other"}},
        "spec": {
            "affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": zones}}},
            "tolerations": [{"key": "gpu", "operator": "Exists"}],
        },
    }
    pod = template(datanode(podTemplate=overrides)).member(2, "n1", 0)
    labels = pod["metadata"]["labels"]
    assert pod["metadata"]["name"] == "demo-datanode-2"
    assert (labels["team"], labels["crail.dev/cluster"]) == ("a", "demo")
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    terms = pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    assert terms == [zone | pin for zone in zones]
    assert len(pod["spec"]["tolerations"]) == 3


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"resources": {"limits": {"memory": "512m"}}}, "did you mean Mi"),
        ({"resources": {"limits": {"memory": "64Mi"}}}, "needs 193Mi"),
        ({"podTemplate": in_container(resources={"limits": {"memory": "64Mi"}})}, "needs 193Mi"),
        ({"podTemplate": {"containers": []}}, "takes metadata and spec, not containers"),
        ({"podTemplate": {"spec": {"nodeName": "n1"}}}, "cannot set nodeName"),
        ({"podTemplate": {"spec": {"containers": {"name": "crail"}}}}, "containers must be a list"),
        ({"podTemplate": {"spec": {"containers": [{"image": "a"}]}}}, "needs a name"),
        ({"podTemplate": in_container(**{"$patch": "delete"})}, "must keep the container"),
    ],
)
def test_a_spec_that_cannot_run_is_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        template(datanode(**spec))


def test_only_a_real_change_makes_a_pod_stale():
    def digest(capacity="1Gi", cpu="1", storage="1Gi", **spec):
        extra = in_container(resources={"limits": {"ephemeral-storage": storage}})
        resources = {"requests": {"cpu": cpu}}
        return template(
            datanode(capacity=capacity, resources=resources, podTemplate=extra, **spec)
        ).digest

    same = [
        digest(1 << 30, "1000m", "1024Mi"),
        digest(cpu=1, image="other:1", replicas=9, placement={"priority": 1, "strategy": "Pack"}),
    ]
    assert set(same) == {digest()}
    assert digest() not in {
        digest("2Gi"),
        digest(cpu="2"),
        digest(tier=3),
        digest(localAccess=True),
    }


@pytest.mark.parametrize("kind", [namenode, datanode, objectserver])
def test_rdma_asks_for_a_device_a_network_and_locked_memory(kind):
    rpc = {"affinity": [0, 2], "polling": True, "maxInline": 0}
    pod = template(kind(rdma={"resourceName": VF, "network": "net/sriov"}, rpc=rpc)).member(
        0, "n", 0
    )
    container = main_container(pod)
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "net/sriov"
    assert container["resources"]["limits"][VF] == container["resources"]["requests"][VF] == "1"
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert (container["command"][0], container["args"][-1]) == (RDMA_PYTHON, "--rdma=auto")
    assert env.items() >= {
        ("CRAIL_RDMA_RESOURCE", VF),
        ("CRAIL_RDMA_NETWORK", "net/sriov"),
        ("CRAIL_RPC_AFFINITY", "0,2"),
        ("CRAIL_RPC_POLLING", "true"),
        ("CRAIL_RPC_MAX_INLINE", "0"),
    }


@pytest.mark.parametrize(
    ("given", "policy"),
    [
        ({}, None),
        ({"hostNetwork": True}, "ClusterFirstWithHostNet"),
        ({"hostNetwork": True, "dnsPolicy": "Default"}, "Default"),
    ],
)
def test_a_pod_on_the_hosts_network_still_asks_the_clusters_dns(given, policy):
    pod = template(datanode(podTemplate={"spec": given})).member(0, "n", 0)
    assert pod["spec"].get("dnsPolicy") == policy


def test_a_namenodes_budget_follows_its_limit():
    def budget(resources):
        arguments = main_container(template(namenode(resources=resources)).pod)["args"]
        return next(a.partition("=")[2] for a in arguments if a.startswith("--memory"))

    assert budget({}) == "1024Mi"
    assert budget({"limits": {"memory": "628Mi"}}) == "400Mi"
    assert budget({"requests": {"memory": "5248Mi"}}) == "4096Mi"


def test_a_namenode_that_sets_nothing_syncs_and_leaves_the_copies_to_the_server():
    pod = template(Kind.NameNode.manifest({"name": "demo"}, spec={})).member(0, "n1", 0)
    arguments = main_container(pod)["args"]
    assert "--sync=always" in arguments
    assert not any(argument.startswith("--replication") for argument in arguments)
