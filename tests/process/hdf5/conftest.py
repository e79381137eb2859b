import functools
import itertools

import h5py
import pytest

from crail import h5
from tests.cluster import Cluster

_numbers = itertools.count()


def with_members(cluster, objectservers=1):
    """Starts a DataNode and the ObjectServers side by side, and waits for them all."""
    members = [cluster.add_datanode(wait=False)]
    members += [cluster.add_objectserver(wait=False) for _ in range(objectservers)]
    for member in members:
        member.wait()
    return cluster


@pytest.fixture(scope="session")
def hdf5_cluster():
    with Cluster(datanodes=0, capacity="256Mi") as cluster:
        yield with_members(cluster)


@pytest.fixture
def make_hdf5_cluster(make_cluster):
    """Makes a cluster of the test's own, for one that fills the store or kills its servers."""

    def make(objectservers=1, **options):
        return with_members(make_cluster(datanodes=0, **options), objectservers)

    return make


@pytest.fixture(scope="session")
def fs(hdf5_cluster):
    return hdf5_cluster.connect()


@pytest.fixture
def path(fs):
    directory = f"/hdf5/{next(_numbers)}"
    fs.mkdir(directory)
    yield f"{directory}/test.h5"
    fs.remove(directory, recursive=True)


@pytest.fixture
def opened(fs, path):
    """Opens the test's container, as often as it is called."""
    return functools.partial(h5.File, path, client=fs)


@pytest.fixture
def files(opened):
    """A new container, and a new file of h5py's to compare it with."""
    with opened("w") as ours, h5py.File("model", "w", driver="core", backing_store=False) as theirs:
        yield ours, theirs
