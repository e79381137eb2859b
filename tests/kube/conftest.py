import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.kube import IMAGE, ROOT, Kubernetes, why_no_lab

_numbers = itertools.count()


def pytest_collection_modifyitems(items):
    # A first test also waits for the tools to be installed and the image to be built.
    for item in items:
        if ROOT / "tests/kube" in item.path.parents:
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture
def kube(cluster):
    """The cluster, seen from a namespace of this test's own."""
    namespace = f"crail-test-{next(_numbers)}"
    cluster.kubectl("create", "namespace", namespace)
    kube = cluster.within(namespace)
    yield kube
    print(kube.kubectl("get", "crail,pods,events", "-o=wide"))  # Shown if the test failed.
    kube.kubectl("delete", "namenodes,datanodes,objectservers", "--all", "--wait=false")
    kube.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
    kube.kubectl("delete", "namespace", namespace, "--wait=false")


@pytest.fixture(scope="session")
def image_build(request, tmp_path_factory):
    """The image is built while the tests that need none run. Call this to wait for it."""
    wanted = any(ROOT / "tests/kube/nodes" in item.path.parents for item in request.session.items)
    if not wanted or "CRAIL_TEST_KUBECONFIG" in os.environ or why_no_lab(nodes=3):
        yield None
        return
    no_lab = Kubernetes(os.environ | {"KUBE_LAB_DIR": str(tmp_path_factory.mktemp("no-lab"))})
    no_lab.control("setup", "--nodes", 0)

    def build():
        for step in (["setup"], ["base-image"], ["build", ROOT, IMAGE]):
            no_lab.control(*step)

    with ThreadPoolExecutor(1) as builder:
        yield builder.submit(build).result
