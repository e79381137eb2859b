import functools

import pytest

from tests.cluster import Cluster
from tests.process.commands import emptied


@pytest.fixture(scope="session")
def cluster():
    """An interrupted copy holds its space until its lease runs out, so that is short."""
    with Cluster(capacity="64Mi", lease_time=1) as cluster:
        yield cluster


@pytest.fixture
def fs(cluster):
    return emptied(cluster)


@pytest.fixture
def crail(cluster, fs, tmp_path):
    """Runs a command in `tmp_path`. Returns its output or, if there is none, its errors' lines."""

    def run(*arguments, code=0, **options):
        done = cluster.cli(*arguments, cwd=tmp_path, text=False, **options)
        assert done.returncode == code, done.stderr
        return done.stdout or done.stderr.decode().splitlines()

    return run


@pytest.fixture
def cp(crail):
    return functools.partial(crail, "cp")


@pytest.fixture
def sync(crail):
    return functools.partial(crail, "sync")
