import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.kube import IMAGE, ROOT, Kubernetes, running_lab, why_no_lab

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
def lab_with_nodes(request):
    """It starts, and gets the image, while the tests that need no node run. Call this to wait."""
    wanted = any(ROOT / "tests/kube/nodes" in item.path.parents for item in request.session.items)
    if not wanted or "CRAIL_TEST_KUBECONFIG" in os.environ or why_no_lab(nodes=3):
        yield None
        return
    tools = Kubernetes(os.environ)
    tools.control("setup", "--nodes", 0)  # Both labs need this part, and only one may install it.

    def start():
        lab = running.enter_context(running_lab(nodes=3))
        lab.control("base-image")
        lab.control("build", ROOT, IMAGE)
        return lab

    with contextlib.ExitStack() as running, ThreadPoolExecutor(1) as starter:
        yield starter.submit(start).result
