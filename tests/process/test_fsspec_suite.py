"""fsspec's own tests for a file system."""

import pytest
from fsspec.tests import abstract

from crail.integrations.fsspec import CrailFileSystem
from tests.cluster import Cluster


@pytest.fixture(scope="module")
def cluster():
    with Cluster(datanodes=1) as cluster:
        yield cluster


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, cluster):
        return CrailFileSystem(cluster.url, cluster.token)

    @pytest.fixture
    def fs_path(self):
        return "/suite"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass
