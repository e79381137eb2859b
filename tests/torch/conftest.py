import secrets

import pytest

from tests.cluster import Cluster


@pytest.fixture(scope="session")
def cluster():
    with Cluster(datanodes=1, capacity="128Mi", block_size="64Ki") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _default_cluster(cluster, monkeypatch):
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def fs(cluster):
    with cluster.connect() as fs:
        yield fs


@pytest.fixture
def home(fs):
    """A directory that is this test's own, and the name for its splits."""
    fs.mkdir(path := f"/test-{secrets.token_hex(4)}")
    yield path
    fs.remove_splits(path)
    fs.remove(path, recursive=True)
