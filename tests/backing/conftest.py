import pytest

from tests.backing.buckets import S3Bucket
from tests.backing.proxy import Proxy
from tests.lab.minio import Minio


@pytest.fixture(scope="session")
def minio():
    server = Minio()
    yield server
    server.close()


@pytest.fixture
def bucket(minio):
    return S3Bucket(minio)


@pytest.fixture
def proxy(minio):
    """Give its `environment` to a backing server, to count or break that server's requests."""
    made = Proxy(minio)
    yield made
    made.close()
