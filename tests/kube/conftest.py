import itertools

import pytest

_numbers = itertools.count()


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
