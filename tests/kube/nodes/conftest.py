import os

import pytest

from tests.kube.nodes.bucket import bucket_in
from tests.kube.nodes.client import Client
from tests.kube.nodes.cluster import all_ready, install_operator
from tests.lab.kube import ROOT, Kubernetes, why_no_lab
from tests.lab.rigs import unavailable


@pytest.fixture(scope="package")
def bare_cluster(lab_with_nodes):
    """The cluster that the user names, or else the lab. Never the current kubeconfig."""
    if kubeconfig := os.environ.get("CRAIL_TEST_KUBECONFIG"):
        if "CRAIL_TEST_IMAGE" not in os.environ:
            pytest.fail("set CRAIL_TEST_IMAGE to a repository:tag that the cluster can run")
        yield Kubernetes(os.environ | {"KUBECONFIG": kubeconfig})
        return
    if reason := why_no_lab(nodes=3):
        unavailable(reason)
    lab = lab_with_nodes.lab.result()
    if lab_with_nodes.release:
        lab_with_nodes.release.exception()  # Waits: an image cannot be loaded during a power cut.
    yield lab
    lab.control("down")  # Now, so that it does not idle beside the other tiers.


@pytest.fixture(scope="package")
def hosts(bare_cluster):
    """Three nodes. The operator and the clients stay on the first."""
    nodes = bare_cluster.items("nodes")
    names = sorted(name for name, node in nodes.items() if not node["spec"].get("taints"))
    assert len(names) == 3, f"these tests need three untainted nodes, found {names}"
    return names


@pytest.fixture(scope="package")
def cluster(bare_cluster, hosts):
    bare_cluster.kubectl("apply", "-f", ROOT / "crds")
    install_operator(bare_cluster, hosts[0])
    yield bare_cluster
    bare_cluster.helm("uninstall", "crail-operator")


@pytest.fixture(scope="package")
def lab(cluster):
    if not cluster.lab:
        pytest.skip("this test cuts power or reaches into nodes, which only the lab allows")
    return cluster


@pytest.fixture(scope="package")
def release_tree(lab, lab_with_nodes):
    """The last release's source. The nodes have its image."""
    return lab_with_nodes.release.result()


@pytest.fixture(scope="module")
def client(kube, hosts):
    """For a module whose tests share one `kube`: a client that has stored its files there."""
    all_ready(kube)
    client = Client(kube, hosts[0])
    client.store()
    assert all(member["used"] for member in client.status()["datanodes"])
    return client


@pytest.fixture
def bucket(lab):
    with bucket_in(lab) as bucket:
        yield bucket
