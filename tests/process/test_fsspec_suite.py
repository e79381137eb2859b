"""fsspec's own tests for a file system."""

import pytest
from fsspec.tests import abstract

from crail.integrations.fsspec import CrailFileSystem


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, calm_cluster):
        return CrailFileSystem(calm_cluster.url, calm_cluster.token)

    @pytest.fixture
    def fs_path(self, home):
        return home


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
