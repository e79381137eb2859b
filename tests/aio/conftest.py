"""A test that is a coroutine runs on asyncio's own loop or, if it asks for `any_loop`, on both."""

import asyncio
import inspect
import secrets

import pytest
import uvloop

import crail.aio
from tests.cluster import Cluster


@pytest.fixture(params=[asyncio, uvloop], ids=["asyncio", "uvloop"])
def any_loop(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    given = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    complaints = []

    async def watched():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: complaints.append(context))
        await test(**given)

    pyfuncitem.funcargs.get("any_loop", asyncio).run(watched())
    assert not complaints
    return True


@pytest.fixture(scope="session")
def cluster():
    """For tests that kill nothing. Its small blocks put many boundaries into little data."""
    with Cluster(datanodes=2, capacity="256Mi", block_size="64Ki", replication=1) as cluster:
        yield cluster


@pytest.fixture
def blocking(cluster):
    return cluster.connect()


@pytest.fixture
def home(blocking):
    """A directory of `cluster` that is this test's own."""
    blocking.mkdir(path := f"/test-{secrets.token_hex(4)}")
    yield path
    blocking.remove(path, recursive=True)


@pytest.fixture
def fs(cluster):
    return crail.aio.Client(cluster.url, cluster.token)
