import pytest

from tests.rdma.rig import rdma_cluster


@pytest.fixture(scope="session")
def servers():
    """Starting a server takes seconds in the guest, so all tests share these two."""
    with rdma_cluster(capacity="96Mi", lease_time=6, dead_time=600) as cluster:
        yield cluster


@pytest.fixture
def cluster(servers):
    yield servers
    servers.print_logs()
    datanode = servers.datanodes[0]
    if not datanode.running:
        datanode.start()
    datanode.resume()
    with servers.connect(transport="tcp") as fs:
        for name in fs.listdir("/"):
            fs.remove(f"/{name}", recursive=True)


@pytest.fixture
def configure(monkeypatch):
    def set_variables(prefix, **settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"CRAIL_{prefix}_{name}".upper(), str(value))

    return set_variables


@pytest.fixture
def connect(cluster, configure):
    """Makes clients with the CRAIL_RDMA_* settings that it is given."""
    clients = []

    def make(timeout=60, **settings):
        configure("rdma", **settings)
        clients.append(cluster.connect(transport="rdma", timeout=timeout))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def fs(connect):
    return connect()


@pytest.fixture
def watch(monkeypatch):
    """Lets a method run as it is, and lists what `note(result, *arguments)` makes of each call."""

    def start(owner, name, note):
        method, notes = getattr(owner, name), []

        def watched(*arguments):
            result = method(*arguments)
            notes.append(note(result, *arguments))
            return result

        monkeypatch.setattr(owner, name, watched)
        return notes

    return start
