"""A URL may name several NameNodes, of which some are away."""

import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from upath import UPath

import crail
from crail.wire.addresses import Address
from tests.cluster import run_cli
from tests.faults.proxy import Proxy


@pytest.fixture
def deaf():
    """An address of ours at which nobody listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield Address(*bound.getsockname())


@pytest.fixture
def mute():
    """An address of ours that takes connections and never answers, as a frozen server does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Address(*listener.getsockname())


def test_a_client_passes_over_the_addresses_that_do_not_answer(calm_cluster, deaf, mute):
    # Addresses are sorted, so this one comes last.
    url = f"crail://localhost:{calm_cluster.namenode.address.port},{deaf},{mute}"
    with crail.connect(url, calm_cluster.token) as fs:
        fs.put("/passed-over", bytes(100_000))
        assert fs.stat("/passed-over").size == 100_000


def test_an_attempt_that_a_service_sent_to_a_pod_that_is_gone_is_soon_made_again(calm_cluster):
    with (
        socket.create_server(("127.0.0.1", 0)) as gone,
        Proxy(calm_cluster.namenode.address) as service,
    ):
        fs = calm_cluster.connect(url=service.address.url, timeout=600)
        service.target = gone.getsockname()
        service.cut()
        gone.settimeout(60)
        with ThreadPoolExecutor() as threads:
            call = threads.submit(fs.stat, "/")
            with gone.accept()[0]:
                service.target = calm_cluster.namenode.address
                assert call.result(60).is_dir


def test_a_wrong_token_is_reported_although_another_member_is_away(calm_cluster, deaf):
    with pytest.raises(PermissionError, match="wrong token"):
        crail.connect(f"{calm_cluster.url},{deaf}", "another")


def test_a_url_of_several_namenodes_is_taken_everywhere(calm_cluster, deaf, monkeypatch):
    url = f"{calm_cluster.url},{deaf}"
    monkeypatch.setenv("CRAIL_TOKEN", calm_cluster.token)
    with fsspec.open(f"{url}/several/file", "wb") as file:
        file.write(b"found")
    fs, path = fsspec.url_to_fs(f"{url}/several")
    assert [fs.cat(name) for name in fs.glob(f"{path}/*")] == [b"found"]
    assert fs.cat(f"{calm_cluster.url}/several/file") == b"found"
    assert pickle.loads(pickle.dumps(fs)).cat(fs.unstrip_protocol(f"{path}/file")) == b"found"
    assert [each.read_bytes() for each in UPath(f"{url}/several").iterdir()] == [b"found"]
    assert run_cli("cat", f"{url}/several/file").stdout == "found"
    assert run_cli("doctor", environment={"CRAIL_URL": url}).returncode == 0
