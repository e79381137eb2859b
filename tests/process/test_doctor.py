"""`crail doctor`, and what is said when RDMA cannot be had. They hold with or without a device."""

import ctypes
import json
import subprocess
import sys

import pytest

from tests.cluster import Cluster, run_cli
from tests.lab.rigs import unavailable
from tests.rdma.tools import limit_locking
from tests.waiting import until

# A device plugin's unit that no host has.
NO_DEVICE = {"CRAIL_RDMA_RESOURCE": "example.com/vf", "PCIDEVICE_EXAMPLE_COM_VF": "ffff:ff:1f.7"}
NO_NEW_PRIVILEGES = 38


@pytest.fixture(scope="module")
def plain():
    with Cluster(datanodes=1, capacity="4Mi") as cluster:
        yield cluster


def examine(cluster, **environment):
    run = run_cli("doctor", "--json", environment=cluster.environment | environment)
    assert not run.stderr
    checks = {check.pop("check"): check for check in json.loads(run.stdout)["checks"]}
    failed = {name: check["detail"] for name, check in checks.items() if check["state"] == "failed"}
    assert run.returncode == bool(failed)
    return checks, failed


def test_a_healthy_cluster_without_rdma_passes(plain):
    checks, failed = examine(plain)
    assert not failed
    assert {"pyverbs", "devices", "lock limit", "huge pages", "token"} <= checks.keys()
    tcp, shm, rdma = (
        checks[f"DataNode {plain.datanodes[0].id} {t}"] for t in ("tcp", "shm", "rdma")
    )
    assert (tcp["state"], shm["state"], rdma["state"]) == ("ok", "ok", "note")
    assert "without --rdma" in rdma["detail"]
    assert "ok      token " in plain.cli("doctor").stdout


@pytest.mark.parametrize(
    ("environment", "check", "remedy"),
    [
        ({"CRAIL_TOKEN": "wrong"}, "token", "check CRAIL_TOKEN"),
        ({"CRAIL_TOKEN": ""}, "token", "set CRAIL_TOKEN"),
        ({"CRAIL_URL": ""}, "NameNode", "set CRAIL_URL"),
        ({"CRAIL_TRANSPORT": "udp"}, "transport", "auto, shm, rdma or tcp"),
        ({"CRAIL_RDMA_MODE": "eager"}, "RDMA settings", "write passive or active"),
    ],
)
def test_each_failure_has_a_remedy(plain, environment, check, remedy):
    assert remedy in examine(plain, **environment)[1][check]


def test_missing_rdma_is_a_failure_where_it_is_wanted(plain):
    _, failed = examine(plain, **NO_DEVICE)
    assert any("RDMA device" in detail for detail in failed.values())


def test_missing_pyverbs_names_its_package(plain, tmp_path):
    (tmp_path / "pyverbs.py").write_text("raise ImportError('not here')")
    _, failed = examine(plain, PYTHONPATH=str(tmp_path), CRAIL_TRANSPORT="RDMA\n")
    assert "python3-pyverbs" in failed["pyverbs"]


def test_a_low_lock_limit_is_named(plain):
    def limit():
        # Without this, root gets its capabilities back from exec.
        ctypes.CDLL(None).prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        limit_locking(65536)

    run = plain.cli("doctor", preexec_fn=limit)
    assert "may lock 65536 bytes: raise `ulimit -l`" in run.stdout


def test_ipc_lock_does_not_count_in_a_user_namespace():
    advise = "from crail.net.rdma import locking; print(locking.advice())"
    inside = ["prlimit", "--memlock=65536", "unshare", "--map-root-user"]
    if subprocess.run([*inside, "true"]).returncode:
        unavailable("this test needs user namespaces: allow `unshare -r`")
    said = subprocess.check_output([*inside, sys.executable, "-c", advise], text=True)
    assert "65536 bytes: raise `ulimit -l`, since IPC_LOCK does not count" in said


def test_a_datanode_that_is_down_fails(make_cluster):
    cluster = make_cluster(datanodes=1, capacity="4Mi")
    member = cluster.datanodes[0].id
    cluster.datanodes[0].kill()
    assert "start it again" in until(lambda: examine(cluster)[1].get(f"DataNode {member}"))


@pytest.mark.parametrize(
    "command", [["namenode"], ["datanode", "--capacity", "4Mi"]], ids=lambda command: command[0]
)
def test_a_server_that_cannot_have_rdma_ends_and_says_why(plain, tmp_path, command):
    options = "--listen", "127.0.0.1:0", "--dir", tmp_path, "--rdma", "auto"
    run = run_cli(*command, *options, environment=plain.environment | NO_DEVICE)
    assert (run.returncode, run.stdout) == (1, "")
    assert run.stderr.splitlines()[-1].startswith("Error: ")
    assert "RDMA device" in run.stderr.splitlines()[-1]


def test_a_cpu_that_is_not_allowed_is_refused_at_the_start(plain, tmp_path):
    environment = plain.environment | {"CRAIL_RPC_AFFINITY": "99999"}
    run = run_cli("namenode", "--listen", "127.0.0.1:0", "--dir", tmp_path, environment=environment)
    assert run.returncode == 1
    assert "CRAIL_RPC_AFFINITY='99999': this process may not use CPU 99999" in run.stderr


def test_tcp_and_shm_load_nothing_of_rdma(plain):
    script = f"""
import sys, crail
for transport in "auto", "tcp":
    crail.connect({plain.url!r}, {plain.token!r}, transport).put("/file", bytes(100_000))
print([name for name in sys.modules if "rdma" in name or "pyverbs" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
