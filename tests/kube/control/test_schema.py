"""What the API server and the chart refuse, and that they take the manual's examples."""

import os
import shlex
import subprocess

import pytest
import yaml

from crail.wire.tokens import is_short
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.plan.workloads import Target
from tests.kube.control import waits
from tests.lab.kube import CHART, ROOT, SYSTEM, CommandError
from tests.lab.objects import backing, datanode, namenode, node, objectserver, stored
from tests.manual import examples
from tests.unit.operator.views import template

DRY_RUN = ("apply", "--dry-run=server")
PAGES = "install operations placement standbys workloads backing-resource security resources"
NEED_A_KUBELET = "wait", "exec"


def crailnode(**spec):
    return Kind.CrailNode.manifest({"name": "n1"}, spec=spec)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (datanode(replica=3), 'unknown field "replica"'),
        (datanode(medium="memory"), 'supported values: "Memory", "HugePages", "Disk"'),
        (datanode(capacity="512m"), "did you mean Mi"),
        (datanode(capacity="4GiB"), "such as 512Mi, 4Gi"),
        (datanode(capacity="4g"), "such as 512Mi, 4Gi"),
        (datanode(capacity=4), "a bare number is bytes"),
        (datanode(capacity="-1Gi"), "must be from 1Mi"),
        (datanode(replicas=-1), "greater than or equal to 0"),
        (datanode(tier=16), "less than or equal to 15"),
        (datanode(storage={"storageClassName": "fast"}), "only to medium: Disk"),
        (datanode(medium="Disk", rdma={"resourceName": "rdma/hca"}), "rdma needs medium"),
        (datanode(rdma={"resourceName": "rdma_vf"}), "spec.rdma.resourceName"),
        (datanode(resources={"limits": {"memory": "lots"}}), "spec.resources.limits.memory"),
        (datanode(resources={"requests": {"memory": "512m"}}), "did you mean Mi"),
        (namenode(resources={"limits": {"memory": "4GiB"}}), "such as 512Mi, 4Gi"),
        (objectserver(resources={"requests": {"memory": 512}}), "a bare number is bytes"),
        (datanode(resources={"requests": {"cpu": 0.5}}), "must be of type integer,string"),
        (crailnode(reserved={"memory": "512m"}), "did you mean Mi"),
        (namenode(storage={"size": "2g"}), "such as 512Mi, 4Gi"),
        (datanode(placement={"nodeselector": {}}), 'unknown field "nodeselector"'),
        (datanode("d" * 64), "at most 63 characters"),
        (objectserver(nameNode="Demo"), "spec.nameNode"),
        (namenode("n" * 60), "at most 54 characters"),
        (namenode("1st"), "must start with a letter"),
        (namenode(replication=9), "less than or equal to 8"),
        (namenode(blockSize="100k"), "multiple of 4Ki"),
        (namenode(blockSize="1Gi"), "from 64Ki to 64Mi"),
        (namenode(storage={"ephemeral": True, "storageClassName": "a"}), "has no claim"),
        (backing(url="bucket/images"), "such as s3://BUCKET/PREFIX"),
        (backing(url="s3://AKIA:se/cret@bucket"), "put keys in secretRef"),
        (backing(url="https://host/data?sig=secret"), "no password or query"),
        (backing(url="https://token@host/data"), "no user"),
        (backing(path="s3://bucket"), "and not a URL"),
        (backing(path="/"), "below the root"),
        (backing(path="/data "), "end with a space"),
        (backing(path="/data/../other"), "must not have .."),
    ],
    ids=lambda value: value if isinstance(value, str) else value["kind"],
)
def test_a_bad_spec_is_refused_with_its_cause(cluster, manifest, message):
    with pytest.raises(CommandError) as refusal:
        cluster.apply(manifest, verb=DRY_RUN)
    assert message in str(refusal.value)


def test_good_specs_are_taken(cluster):
    urls = " S3://bucket/images/ ", "abfs://container@account.dfs.core.windows.net/images"
    cluster.apply(*(backing(url=url, path="data/a..b/") for url in urls), verb=DRY_RUN)
    sizes = ["4Gi", "1.5Gi", "10G", 1 << 33, "1e9", "3060164198400m"]
    cluster.apply(
        *(datanode(capacity=size) for size in sizes),
        *(crailnode(reserved={"memory": size, "cpu": "500m"}) for size in (0, *sizes)),
        *(namenode(blockSize=size) for size in ("64Ki", "0.5Mi", 1 << 20)),
        {"apiVersion": "crail.dev/v1alpha1", "kind": "NameNode", "metadata": {"name": "bare"}},
        verb=DRY_RUN,
    )
    assert cluster.kubectl(*DRY_RUN, "-f", ROOT / "examples/production.yaml").count("dry run") == 3
    assert "each member holds" in cluster.kubectl("explain", "datanode.spec.capacity")


def test_what_would_lose_data_cannot_be_changed(kube):
    kube.apply(namenode(storage={}), datanode())
    for what, spec in [
        ("datanode/demo", {"nameNode": "other"}),
        ("datanode/demo", {"medium": "Disk"}),
        ("namenode/demo", {"storage": {"ephemeral": True}}),
        ("namenode/demo", {"storage": {"storageClassName": "other"}}),
    ]:
        with pytest.raises(CommandError, match="cannot be changed"):
            kube.patch(what, {"spec": spec})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("watchNamespace: [a]", "watchNamespace"),
        ("image: {tag: 20240101}", "put it in quotes"),
        ("image: {tag: 1.0}", "put it in quotes"),
        ("image: {repository: 'localhost:5000/crail:1'}", "give that as image.tag"),
        ("image: {repository: 'https://localhost/crail'}", "leave out its scheme"),
        ("image: {repository: 'crail@sha256:0a'}", "has a digest"),
        ("image: {tag: ':1'}", "begins with a colon"),
        ("rackLabel: example.com/rack/", "rackLabel"),
        ("csi: {kubeletDir: '/var/lib/kubelet '}", "kubeletDir"),
    ],
)
def test_the_chart_refuses_a_bad_value_with_its_cause(cluster, tmp_path, values, message):
    (tmp_path / "values.yaml").write_text(values)
    with pytest.raises(CommandError, match=message):
        cluster.helm("template", CHART, "--values", tmp_path / "values.yaml")


def test_the_chart_takes_a_port_a_tag_of_digits_and_trailing_slashes(cluster):
    image = "--set=image.repository=localhost:5000/crail/,image.tag=20240101"
    made = cluster.helm("template", CHART, image, "--set=csi.enabled=true,csi.kubeletDir=/k/")
    assert 'image: "localhost:5000/crail:20240101"' in made
    assert 'path: "/k/pods"' in made


@pytest.mark.parametrize(
    "request_", ["list secrets", "update datanodes", "patch datanodes", "patch nodes"]
)
def test_the_operator_has_no_right_that_it_does_not_need(cluster, request_):
    account = f"--as=system:serviceaccount:{SYSTEM}:crail-operator"
    assert cluster.kubectl("auth", "can-i", "create", "pods", account) == "yes\n"
    with pytest.raises(CommandError, match=r"^no"):
        cluster.kubectl("auth", "can-i", *request_.split(), account)


def commands(page, program):
    text = "".join(examples(f"{page}.md", "sh")).replace("\\\n", "")
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == [program]]


def test_the_pages_manifests_and_commands_are_taken(kube, operator, monkeypatch):
    monkeypatch.chdir(ROOT)
    kube.apply(node("node1"))
    kube.kubectl("apply", "-f", "examples/cluster.yaml")
    waits.crailnode(kube, "node1")
    for page in PAGES.split():
        blocks = examples(f"{page}.md", "yaml")
        manifests = [each for block in blocks for each in yaml.safe_load_all(block)]
        runnable = [words for words in commands(page, "kubectl") if words[0] not in NEED_A_KUBELET]
        assert manifests or runnable, page
        for words in runnable:
            kube.kubectl(*words, *["--dry-run=server"] * (words[0] != "get"))
        for manifest in manifests:
            kube.apply(manifest, verb=DRY_RUN)
            # The operator refuses some things that the API server cannot see.
            if manifest["apiVersion"] == names.API_VERSION:
                template(manifest)
            elif "schedulingGates" in manifest["spec"]:
                Target.of(stored(manifest))


def test_the_monitoring_pages_values_turn_on_all_three(cluster):
    # The lab lacks the Prometheus operator's CRDs, so the chart is only rendered.
    (words,) = commands("monitoring", "helm")
    made = yaml.safe_load_all(cluster.helm("template", CHART, *words[words.index("--set") :]))
    assert {"PodMonitor", "PrometheusRule", "ConfigMap"} <= {each["kind"] for each in made if each}


def test_the_security_pages_token_is_long_enough():
    script = examples("security.md", "sh")[0] + "printenv CRAIL_TOKEN"
    token = subprocess.check_output(["sh", "-c", script], env={"PATH": os.defpath}, text=True)
    assert not is_short(token.strip())
