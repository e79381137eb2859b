import itertools
from typing import NamedTuple

import pytest

import crail
from tests.cluster import Cluster
from tests.mount.mounts import Mounted, require_fuse

_numbers = itertools.count()


class Place(NamedTuple):
    """A new directory: through two mounts, and as `top` through a client."""

    here: object
    there: object
    fs: crail.Client
    top: str


@pytest.fixture(scope="session")
def store():
    """Its blocks are small, so that small files cross their edges."""
    require_fuse()
    with Cluster(1, capacity="512Mi", block_size="64Ki") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def two_mounts(store):
    """The second is as on another host, in a pod: over TCP, and with callers that have no pid."""
    far = {"environment": {"CRAIL_TRANSPORT": "tcp"}, "launcher": ("unshare", "-p", "--kill-child")}
    with Mounted(store) as first, Mounted(store, **far) as second:
        yield first, second


@pytest.fixture
def place(store, two_mounts):
    name = f"test{next(_numbers)}"
    with store.connect() as fs:
        fs.mkdir(f"/{name}")
        yield Place(two_mounts[0] / name, two_mounts[1] / name, fs, f"/{name}")
        fs.remove(f"/{name}", recursive=True)
