import compileall
import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.lab import release
from tests.lab.kube import IMAGE, ROOT, Kubernetes, running_lab, why_no_lab

_numbers = itertools.count()


def pytest_collection_modifyitems(items):
    # A first test also waits for the tools to be installed and the image to be built.
    for item in items:
        if ROOT / "tests/kube" in item.path.parents:
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session", autouse=True)
def _compiled_operator():
    """Tests start it dozens of times. With PYTHONDONTWRITEBYTECODE, each would compile it."""
    compileall.compile_dir(ROOT / "operator", quiet=2)


@pytest.fixture
def kube(cluster):
    """The cluster, seen from a namespace of this test's own."""
    with cluster.temporary_namespace(next(_numbers)) as kube:
        yield kube


@pytest.fixture(scope="session")
def lab_with_nodes(request, tmp_path_factory):
    """Futures of the lab and of the release's source, each done once the nodes have its image.

    The work goes on in the background, while the tests that need no node run.
    """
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

    def build_release():
        release.unpack(tree)
        lab.result().control("build", tree, release.IMAGE)
        return tree

    tree = tmp_path_factory.mktemp("release")
    upgrades = any("release_tree" in item.fixturenames for item in request.session.items)
    with contextlib.ExitStack() as running, ThreadPoolExecutor(1) as starter:
        lab = starter.submit(start)
        yield SimpleNamespace(lab=lab, release=starter.submit(build_release) if upgrades else None)
