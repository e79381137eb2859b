"""`crail local`, the servers' logs, and commands that need a cluster of their own."""

import json
import os
import signal
import socket
import subprocess
import sys

from tests.cluster import run_cli

CRAIL = sys.executable, "-m", "crail"
SMALL = "--datanodes", "1", "--capacity", "8MiB"


def test_local_runs_a_command_and_keeps_a_directory(tmp_path):
    local = "local", *SMALL, "--dir", tmp_path, "--"
    script = '"$@" cp - crail:///kept && exit 7'
    text = "kept\n" * 20_000
    assert run_cli(*local, "sh", "-c", script, "sh", *CRAIL, input=text).returncode == 7
    done = run_cli(*local, *CRAIL, "cat", "/kept")
    assert (done.returncode, done.stdout, done.stderr) == (0, text, "")

    done = run_cli(*local, "no-such-program")
    assert (done.returncode, done.stderr.count("\n")) == (127, 1)


def test_other_commands_find_a_running_local_cluster():
    with subprocess.Popen([*CRAIL, "local", *SMALL], stdout=subprocess.PIPE, text=True) as local:
        try:
            assert "1 x 8Mi runs at crail://127.0.0.1:" in local.stdout.readline()
            (member,) = json.loads(run_cli("status", "--json").stdout)["datanodes"]
            assert member["capacity"] == 8 << 20
        finally:
            local.send_signal(signal.SIGINT)
        assert local.wait(60) == 0
    assert "start one with `crail local`" in run_cli("ls").stderr


def test_local_says_what_would_keep_other_commands_from_finding_it(tmp_path):
    (tmp_path / "file").touch()
    done = run_cli("local", "--datanodes", 0, environment={"XDG_STATE_HOME": f"{tmp_path}/file"})
    assert (done.returncode, "set XDG_STATE_HOME" in done.stderr) == (1, True), done.stderr

    environment = os.environ | {"CRAIL_URL": "crail://127.0.0.1:1"}
    command = *CRAIL, "local", "--datanodes", "0"
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as local:
        try:
            assert "commands go to crail://127.0.0.1:1" in local.stderr.readline()
        finally:
            local.terminate()


def test_a_server_says_in_one_line_why_it_cannot_start(tmp_path):
    (tmp_path / "file").touch()
    token = {"CRAIL_TOKEN": "a token"}
    for variables, directory, words in [
        ({}, tmp_path, "set CRAIL_TOKEN"),
        (token | {"CRAIL_LOG_FORMAT": "xml"}, tmp_path, "text or json"),
        (token, tmp_path / "file", str(tmp_path / "file")),
    ]:
        arguments = "namenode", "--listen", "127.0.0.1:0", "--dir", directory
        done = run_cli(*arguments, environment=variables)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, words in line) == (1, True), line


def test_logs_are_one_line_an_event_and_hold_no_token(make_cluster, monkeypatch):
    cluster = make_cluster(datanodes=0)
    monkeypatch.setenv("CRAIL_LOG_FORMAT", "json")
    cluster.add_datanode(advertise=f"{cluster.token}.invalid").kill(signal.SIGTERM)
    cluster.namenode.kill(signal.SIGTERM)
    text, as_json = cluster.namenode.log.read_text(), cluster.datanodes[0].log.read_text()
    assert "[token].invalid" in text
    assert all(line.isprintable() and line[:4].isdigit() for line in text.splitlines())
    events = [json.loads(line) for line in as_json.splitlines()]
    assert {tuple(event) for event in events} == {("time", "level", "logger", "message")}
    assert cluster.token not in text + as_json


def test_drain_moves_the_blocks_and_can_be_cancelled(make_cluster):
    cluster = make_cluster(datanodes=1)
    fs, data, first = cluster.connect(), os.urandom(3 << 20), cluster.datanodes[0]
    fs.put("/f", data)
    done = cluster.cli("drain", "--timeout", "1", first.id)
    assert (done.returncode, "no room" in done.stderr) == (1, True), done.stderr
    assert cluster.cli("drain", "--cancel", first.id).returncode == 0
    assert first.status.state == "live"
    cluster.add_datanode()
    assert cluster.cli("drain", first.id).stdout == f"{first.id} is drained\n"
    first.kill()
    assert fs.get("/f") == data


def test_behind_a_port_forward_the_error_says_what_to_do(make_cluster):
    """The NameNode answers, and the address that it gives for the DataNode does not."""
    cluster = make_cluster(datanodes=0)
    with socket.socket() as elsewhere:
        datanode = cluster.add_datanode(advertise="127.0.0.2")
        elsewhere.bind(("127.0.0.2", datanode.address.port))
        cluster.connect(transport="shm").put("/large", bytes(1 << 20))
        cluster.environment["CRAIL_TRANSPORT"] = "tcp"
        assert cluster.cli("ls").stdout == "large\n"
        for arguments in ["cat", "/large"], ["cp", "-", "crail:///new"], ["fsck", "--verify"]:
            done = cluster.cli("--timeout", "1", *arguments, input="x" * 100_000)
            (line,) = done.stderr.splitlines()
            assert done.returncode == 3, line
            assert all(words in line for words in ["127.0.0.2", "port-forward", "kubectl exec"]), (
                line
            )
