import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import crail
from tests.cluster import run_cli
from tests.data import MIB, noise
from tests.waiting import until

PARENT = """
import crail, os, signal
cluster = crail.LocalCluster(datanodes=2, capacity="8Mi", objectservers=0)
pids = [server.process.pid for server in cluster._group.servers]
os.kill(pids[-1], signal.SIGSTOP)
print(cluster._directory, cluster._group._watchdog.pid, *pids, flush=True)
input()
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", ["killed", "group killed", "exits without closing"])
def test_nothing_outlives_its_parent(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], process_group=0, **pipes) as parent:
        directory, *pids = parent.stdout.readline().decode().split()
        assert (len(pids), all(map(is_running, pids))) == (4, True)
        if ending == "exits without closing":
            parent.communicate(b"\n")
        else:
            (os.kill if ending == "killed" else os.killpg)(parent.pid, signal.SIGKILL)
    until(lambda: not any(map(is_running, pids)) and not Path(directory).exists())


def test_a_directory_keeps_the_data_for_the_next_cluster(tmp_path):
    options = {"directory": tmp_path, "objectservers": 0, "replication": 2}
    with crail.LocalCluster(2, "8Mi", **options) as cluster:
        cluster.connect().put("/f", noise(MIB))
    with pytest.raises(ValueError, match="holds the blocks of 2 DataNodes"):
        crail.LocalCluster(1, "8Mi", directory=tmp_path)
    with pytest.raises(OSError, match="was made with --capacity"):
        crail.LocalCluster(2, "16Mi", **options)
    with crail.LocalCluster(2, "8MiB", **options) as cluster:
        fs = cluster.connect(transport="tcp")
        assert fs.get("/f") == noise(MIB)
        assert sorted(fs.locations("/f")[0].locations) == ["node0", "node1"]


def test_a_directory_gains_a_standby_and_then_needs_both_journals(tmp_path):
    options = {"datanodes": 0, "directory": tmp_path, "objectservers": 0}
    with crail.LocalCluster(**options) as cluster:
        cluster.connect().put("/alone", b"1")
    with crail.LocalCluster(namenodes=2, **options) as cluster:
        fs = cluster.connect()
        cluster._group.servers[0].process.kill()
        fs.put("/second", b"2")
    with pytest.raises(ValueError, match="holds the journals of 2 NameNodes"):
        crail.LocalCluster(**options)
    with crail.LocalCluster(namenodes=2, **options) as cluster:
        assert cluster.connect().get_many(["/alone", "/second"]) == [b"1", b"2"]


def test_crail_local_runs_a_pair_and_status_shows_it():
    both = f"{sys.executable} -m crail status; {sys.executable} -m crail status --json"
    shown = run_cli("local", "--datanodes=0", "--namenodes=2", "--", "sh", "-c", both).stdout
    text, brace, rest = shown.partition("{")
    members = json.loads(brace + rest)["namenodes"]
    assert sorted(member["role"] for member in members) == ["leader", "standby"]
    for member in members:
        assert f"NameNode {member['name']} at {member['address']}: {member['role']}" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capacity": "lots"}, "'lots' is not a size"),
        ({"capacity": 256}, "too small"),
        ({"datanodes": -1}, "datanodes is a number"),
        ({"namenodes": 4}, "namenodes is a number from 1 to 3"),
        ({"replication": 0}, "replication is a number"),
        ({"replication": 2}, "needs 2 datanodes"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        crail.LocalCluster(**options)
