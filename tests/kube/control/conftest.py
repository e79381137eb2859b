import re

import pytest

from tests.lab.kube import Operator, running_lab, why_no_lab
from tests.lab.rigs import unavailable


@pytest.fixture(scope="package")
def cluster(lab_with_nodes):
    if reason := why_no_lab(nodes=0):
        unavailable(reason)
    with running_lab(nodes=0) as lab:
        lab.install("replicas=0")  # The chart brings its own CRDs.
        yield lab


@pytest.fixture(scope="package")
def shared_operator(cluster):
    with Operator(cluster, "first", "--dead-node-grace=60", "--stall-limit=8") as operator:
        yield operator


@pytest.fixture
def operator(shared_operator, kube):
    """A running operator. The test's Nodes go when it ends."""
    start = len(shared_operator.log.read_text())
    yield shared_operator.start()
    print(log := shared_operator.log.read_text()[start:])
    kube.kubectl("delete", "nodes,crailnodes", "--all", "--wait=false")
    assert not re.search(r"a round failed.*Traceback", log)
