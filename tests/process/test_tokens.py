"""The token, and whether TLS is on, change under running servers and jobs."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import crail
from crail import h5
from crail.net.tls import TlsConnection
from tests.data import MIB, noise
from tests.process.namenodes import ClusterWithFile
from tests.waiting import until

NEW = "the-token-that-comes-next"


@pytest.fixture(scope="module")
def cluster(hosts):
    with hosts[0].entered(), ClusterWithFile(2, host=hosts[0].ip) as cluster:
        cluster.add_objectserver()
        yield cluster


@contextlib.contextmanager
def working(fs):
    """A job that runs all the while, with a file open. Yields a wait for its next whole round."""

    def work():
        with fs.open("/open", "wb") as file:
            file.write(data := noise(2 * MIB))
            for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                fs.put("/f", data)
                assert fs.get("/f") == data
                with h5.File("/container", "a", client=fs) as container:
                    container.attrs["round"] = number
                rounds.append(number)
        assert fs.get("/open") == data

    def goes_on():
        wanted = len(rounds) + 2
        until(lambda: len(rounds) >= wanted or job.done())

    rounds, stop = [], threading.Event()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(work)
        try:
            goes_on()
            yield goes_on
        finally:
            stop.set()
        job.result()


def test_a_change_of_token_restarts_nothing_and_fails_no_job(cluster, tmp_path, monkeypatch):
    old, jobs_file = cluster.token, tmp_path / "token"
    jobs_file.write_text(old)
    monkeypatch.setenv("CRAIL_TOKEN_FILE", str(jobs_file))
    monkeypatch.setenv("CRAIL_TOKEN", "the file wins")
    fixed, resting_on_old = cluster.connect(timeout=5), cluster.channels(old)
    with crail.connect(cluster.url, transport="tcp") as fs, working(fs) as goes_on:
        # The job hears of the new token before the servers do.
        jobs_file.write_text(NEW)
        with crail.connect(cluster.url) as another:
            assert another.exists("/f")

        cluster.write(NEW)
        resting_on_new = cluster.channels(NEW)
        resting_on_old += cluster.channels(old)
        goes_on()
        fixed.put("/in-the-grace-period", noise(MIB))
        assert not any(channel.stream.has_ended() for channel in resting_on_old)

        cluster.write(NEW, "grace=0")
        cluster.token = NEW
        until(lambda: all(channel.stream.has_ended() for channel in resting_on_old))
        goes_on()
    with pytest.raises(PermissionError, match="wrong token"):
        fixed.stat("/")
    assert not any(channel.stream.has_ended() for channel in resting_on_new)
    assert all(server.running for server in cluster.servers)
    cluster.wait_for_roles(a="leader", b="standby")
    assert not any(token in s.log.read_text() for s in cluster.servers for token in (old, NEW))


def test_a_server_waits_for_a_token_that_the_namenode_got_first(hosts, tmp_path):
    late = tmp_path / "token"
    with hosts[0].entered(), ClusterWithFile(0, 1) as cluster:
        late.write_text(cluster.token)
        environment = {"CRAIL_TOKEN_FILE": str(late)}
        datanode = cluster.add_datanode(wait=False, environment=environment)
        members = cluster.add_objectserver(environment=environment), datanode.wait()
        cluster.write(NEW, "grace=0")
        cluster.token = NEW
        until(lambda: all("wrong token" in member.log.read_text() for member in members))
        late.write_text(NEW)
        fs = cluster.connect()
        with h5.File("/container", "w", client=fs) as container:
            container["data"] = range(100_000)
            assert container["data"][-1] == 99_999
        assert all(member.running for member in members)


def test_a_server_that_starts_knows_an_old_token_only_if_it_is_listed(hosts):
    with hosts[0].entered(), ClusterWithFile(1, 1) as cluster:
        cluster.connect().put("/f", data := noise(MIB))
        cluster.write(NEW)
        cluster.datanodes[0].restart()
        with pytest.raises(OSError, match="wrong token") as refusal:
            cluster.connect(timeout=1).get("/f")
        assert "out of this machine's reach" not in str(refusal.value)
        cluster.write(NEW, f"accept={cluster.token}")
        cluster.namenode.restart()
        assert cluster.connect().get("/f") == data


def test_a_server_goes_on_with_its_token_if_the_file_turns_bad(cluster):
    for lines, complaint in [
        ([], "holds no token"),
        (["short", "grace=0"], "at least 16 characters"),
        (["a-token-that-is-long-enough", "grase=0"], "line 2 is not"),
    ]:
        cluster.write(*lines)
        assert cluster.channels(cluster.token)
        assert complaint in cluster.namenode.log.read_text()
    cluster.write(cluster.token)


def test_tls_goes_off_and_on_under_a_job(cluster):
    def are_encrypted(channels):
        return {isinstance(channel.stream, TlsConnection) for channel in channels}

    def turn(setting):
        cluster.write(cluster.token, f"tls={setting}")
        wanted = 0 if setting == "on" else 4
        until(lambda: len(cluster.status().without_tls) == wanted)

    turn("off")
    *in_the_clear, local = cluster.channels(cluster.token)
    assert are_encrypted(in_the_clear) == {False}
    assert "traffic is not encrypted" in cluster.cli("status").stdout
    with working(cluster.connect(transport="tcp")) as goes_on:
        turn("on")
        until(lambda: all(channel.stream.has_ended() for channel in in_the_clear))
        goes_on()
    assert not local.stream.has_ended()
    assert are_encrypted(cluster.channels(cluster.token)[:-1]) == {True}
