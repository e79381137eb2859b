import functools
import itertools

import pytest

from crail import h5
from tests.cluster import Cluster

_numbers = itertools.count()


@pytest.fixture(scope="session")
def hdf5_cluster():
    with Cluster(datanodes=1, capacity="256Mi") as cluster:
        cluster.add_objectserver()
        yield cluster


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
