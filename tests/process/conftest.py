import os
import secrets
import shutil

import pytest

from tests.cluster import Cluster
from tests.hosts import two_hosts
from tests.lab.rigs import unavailable


@pytest.fixture(scope="session")
def calm_cluster():
    """For tests that break nothing. Its small blocks put many boundaries into little data."""
    with Cluster(datanodes=2, capacity="128Mi", block_size="64Ki", replication=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def hosts():
    if os.geteuid() or not shutil.which("ip"):
        unavailable("two hosts are made of network namespaces, which needs root and iproute2")
    with two_hosts() as both:
        yield both


@pytest.fixture
def home(calm_cluster):
    """A directory of `calm_cluster` that is this test's own."""
    path = f"/test-{secrets.token_hex(4)}"
    with calm_cluster.connect() as fs:
        fs.mkdir(path)
        yield path
        fs.remove(path, recursive=True)
