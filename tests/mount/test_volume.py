"""The CSI plugin with real mounts. tests/kube/nodes/test_volume.py has it with a real kubelet."""

import ast
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import yaml

import crail
from crail.wire.limits import SMALL_VALUE
from crail_csi import DRIVER, fuse, serve
from crail_csi.processes import Process
from tests.cluster import Cluster, is_stopped
from tests.lab.programs import require_package
from tests.manual import examples
from tests.mount.driver import NODE, Driver, Pod
from tests.mount.mounts import require_fuse
from tests.waiting import until


@pytest.fixture(scope="module")
def driver():
    require_fuse()
    require_package("bwrap", "bubblewrap")
    driver = Driver()
    yield driver
    driver.close()


@pytest.fixture(scope="module")
def cluster(driver, tmp_path_factory):
    """The first DataNode is the node's. The second has its socket among the node's other files."""
    with Cluster(datanodes=0, replication=1) as cluster:
        elsewhere = tmp_path_factory.mktemp("sockets")
        for each in [
            cluster.add_datanode(False, socket_dir=d) for d in (driver.sockets, elsewhere)
        ]:
            each.wait()
        yield cluster


@pytest.fixture
def make_pod(driver, cluster):
    pods = []

    def make(secret=cluster.environment, **options):
        pods.append(Pod(driver, secret, **options))
        return pods[-1]

    yield make
    print(driver.log.read_text())
    for pod in pods:
        pod.close()
    assert not list(driver.state.iterdir())
    assert cluster.token not in driver.log.read_text()


def proc(pid, name):
    return Path(f"/proc/{pid}/{name}").read_text()


def unread_requests(server):
    sockets = (line.split() for line in proc(server.pid, "net/tcp").splitlines()[1:])
    port = f":{server.address.port:04X}"
    return sum(s[1].endswith(port) and int(s[4].partition(":")[2], 16) > 0 for s in sockets)


def delete_image(pid):
    """Hides the programs and libraries from a mount's process, as the kubelet's clean-up would."""
    program = """if True:
        import ctypes, os, sys
        libc = ctypes.CDLL(None)
        assert libc.setns(os.open(sys.argv[1], os.O_RDONLY), 0) == 0
        for path in filter(os.path.isdir, sys.argv[2:]):
            assert libc.mount(b"none", os.fsencode(path), b"tmpfs", 0, None) == 0
    """
    places = "/usr", "/lib", "/lib64", *filter(None, sys.path)
    subprocess.run([sys.executable, "-c", program, f"/proc/{pid}/ns/mnt", *places], check=True)


def test_it_tells_the_kubelet_who_it_is(driver):
    info = driver.call("GetInfo")
    assert (info.type, list(info.supported_versions)) == ("CSIPlugin", ["1.0.0"])
    assert driver.call("GetPluginInfo").name == DRIVER
    assert driver.call("NodeGetInfo").node_id == NODE
    assert (driver.root / f"{DRIVER}.sock").stat().st_mode & 0o077 == 0


def test_the_manuals_first_pod_runs(cluster, make_pod):
    spec = yaml.safe_load(examples("volume.md", "yaml")[0])["spec"]
    (container,), (volume,) = spec["containers"], spec["volumes"]
    assert (volume["csi"]["driver"], container["volumeMounts"][0]["mountPath"]) == (
        DRIVER,
        "/store",
    )
    pod = make_pod(attributes=volume["csi"]["volumeAttributes"]).start()
    assert pod.main.run(shlex.join(container["command"])) == "hello"
    assert cluster.connect().get("/greeting") == b"hello\n"


def test_a_mount_is_served_near_its_data_without_privilege(driver, cluster, make_pod, tmp_path):
    path = "/--read-only $(id); `id` ü,allow_root"
    fs = cluster.connect(location="host1")
    fs.put(f"{path}/far", b"far" * 100_000)
    extra = {"CRAIL_TOKEN_FILE": "/etc/hostname", "CRAIL_LOCATION": "host1", "PYTHONPATH": "/x"}
    pod = make_pod(cluster.environment | extra, attributes={"path": f" {path}/\n"}).start()

    assert pod.main.run("for n in 1 2 3; do seq 100000 >/store/$n; done; ls /store").split() == [
        *("1", "2", "3", "far")
    ]
    places = {host for n in "123" for b in fs.locations(f"{path}/{n}") for host in b.locations}
    assert places == {NODE}
    assert pod.main.run("cat /store/* | wc -c") == str(3 * fs.stat(f"{path}/1").size + 300_000)
    daemon = pod.daemon()
    arenas = {line.split()[-1] for line in proc(daemon, "maps").splitlines() if "/arena" in line}
    assert arenas == {str(cluster.datanodes[0].directory / "arena")}
    device = pod.target.stat().st_dev
    read_ahead = Path(f"/sys/class/bdi/{os.major(device)}:{os.minor(device)}/read_ahead_kb")
    until(lambda: read_ahead.read_text() == "1024\n")

    status = dict(line.partition(":\t")[::2] for line in proc(daemon, "status").splitlines())
    assert {*status["Uid"].split(), *status["Gid"].split()} == {"65534"}
    assert {int(value, 16) for name, value in status.items() if name.startswith("Cap")} == {0}
    assert (status["NoNewPrivs"], status["Groups"].strip()) == ("1", "")
    environment = proc(daemon, "environ")
    assert cluster.token not in proc(daemon, "cmdline") + environment
    assert not [key for key, value in extra.items() if f"{key}={value}" in environment]
    root = Path(f"/proc/{daemon}/root")
    assert [each.name for each in root.glob("proc/[0-9]*")] == ["1"]
    for hidden in tmp_path, driver.state, pod.target.parent, "/etc/passwd", "/dev/fuse":
        assert not Path(f"{root}{hidden}").exists()


def test_a_redirection_or_a_child_in_a_pod_publishes_nothing_early(cluster, make_pod):
    fs = cluster.connect()
    fs.put("/redirected/f", b"old")
    shell = make_pod(attributes={"path": "/redirected"}).start().main
    shell.send("{ echo ready >&2; read -r; printf half; /bin/echo half >&2; read -r; } >/store/f")
    for step in "ready", "half":
        assert shell.read_line() == step
        assert fs.get("/redirected/f") == b"old"
        shell.send("")
    assert (shell.run(""), fs.get("/redirected/f")) == ("", b"half")
    assert (shell.run(": >/store/f"), fs.get("/redirected/f")) == ("", b"")


def test_open_small_values_leave_a_mounts_memory_for_a_file_of_bounded_size(cluster, make_pod):
    count, size = 3000, SMALL_VALUE
    cluster.connect().put_many({f"/small/{n}": b"%*d" % (size, n) for n in range(count)})
    pod = make_pod(attributes={"path": "/small"}).start()
    script = f"ulimit -n 4096; for n in {{0..{count - 1}}}; do exec {{fd}}</store/$n; done"
    assert pod.main.run(script) == ""
    files = Path(f"/proc/{pod.daemon()}/fd").iterdir()
    (spill_file,) = [each for each in files if each.readlink().parent == pod.target.parent]
    assert spill_file.stat().st_size >= 400 * size
    assert pod.main.run("cat <&10; cat <&11").split() == ["0", "1"]
    assert re.search(rf"Max file size +{1 << 30} +{1 << 30} ", proc(pod.daemon(), "limits"))


def test_a_mount_reaches_only_what_its_pod_reaches(cluster, make_pod):
    pod = make_pod(isolated=True).start_sandbox()
    assert pod.await_problem().startswith(f"UNAVAILABLE: this pod cannot use {cluster.url}")


def test_a_read_only_volume_takes_no_writes(cluster, make_pod):
    cluster.connect().put("/read-only/file", b"text")
    reader_only = {"access_mode": {"mode": 3}, "mount": {"mount_flags": ["noexec"]}}
    pod = make_pod(attributes={"path": "/read-only"}, volume_capability=reader_only).start()
    assert pod.main.run("cat /store/file") == "text"
    assert "Read-only file system" in pod.main.run("rm -f /store/file")
    flags = os.ST_RDONLY | os.ST_NOEXEC | os.ST_NOSUID | os.ST_NODEV
    assert os.statvfs(pod.target).f_flag & flags == flags


def test_a_wrong_token_and_then_a_wrong_path_are_named_and_can_be_mended(cluster, make_pod):
    pod = make_pod(cluster.environment | {"CRAIL_TOKEN": "wrong"}, attributes={"path": "/later"})
    assert "refuses the token" in pod.start_sandbox().await_problem()
    # So no container starts, and none writes to the node's disk in place of the store.
    with pytest.raises(OSError, match=r"not connected|connection abort"):
        pod.target.stat()
    pod.secret = cluster.environment
    until(lambda: "'/later' does not exist" in pod.await_problem())
    cluster.connect().put("/later/file", b"text")
    until(lambda: pod.layers() == 2)
    assert pod.start_container().main.run("cat /store/file") == "text"
    assert pod.publish() is None


def test_a_bad_request_is_refused_and_leaves_nothing(driver, make_pod, tmp_path):
    misspelt = make_pod(attributes={"Path": "/"})
    assert misspelt.publish() == "INVALID_ARGUMENT: volumeAttributes takes only path, not 'Path'"
    assert "not a block device" in make_pod(volume_capability={"block": {}}).publish()
    assert not misspelt.target.exists()
    with pytest.raises(grpc.RpcError, match="not where a kubelet keeps"):
        driver.call("NodeUnpublishVolume", target_path=str(tmp_path))
    assert tmp_path.exists()


def test_a_mount_outlasts_the_driver_and_is_made_again_when_it_dies(driver, cluster, make_pod):
    fs = cluster.connect()
    pod = make_pod().start_sandbox()
    reader = pod.start_container(read_only=True).main
    daemon = pod.start_container().daemon()
    assert pod.main.run("exec 3>/store/open; echo before >&3") == ""
    driver.stop()
    assert pod.main.run("echo meanwhile >&3") == ""
    driver.start()
    assert pod.publish() is None
    assert pod.main.run("echo after >&3; exec 3>&-") == ""
    assert fs.get("/open") == b"before\nmeanwhile\nafter\n"
    assert (pod.daemon(), pod.layers()) == (daemon, 1)

    os.kill(daemon, signal.SIGKILL)
    assert "The mount is made again" in pod.await_problem()
    until(lambda: pod.main.run("head -n 1 /store/open") == "before")

    assert driver.stop(signal.SIGTERM) == 0
    os.kill(pod.daemon(), signal.SIGKILL)
    until(lambda: "not connected" in pod.main.run("ls /store"))
    driver.start()
    until(lambda: pod.main.run("tail -n 1 /store/open") == "after")
    assert "Read-only file system" in reader.run("rm -f /store/open")
    assert pod.main.run("rm /store/open") == ""

    pod.unpublish()
    assert (pod.layers(), pod.daemons(), pod.target.exists()) == (0, [], False)


def test_a_pod_starts_though_the_driver_dies_before_its_sandbox_is_there(driver, cluster, make_pod):
    cluster.connect().put("/early/file", b"text")
    pod = make_pod(attributes={"path": "/early"})
    assert pod.publish() is None
    driver.stop()
    with pytest.raises(OSError, match="not connected"):
        pod.target.stat()
    driver.start()
    pod.start_sandbox()
    until(lambda: pod.layers() == 2)
    assert pod.start_container().main.run("cat /store/file") == "text"


def test_a_mount_outlasts_its_image(driver, make_cluster, make_pod):
    cluster = make_cluster(1, capacity="8Mi")
    cluster.connect().put("/file", b"old" * 100_000)
    pod = make_pod(cluster.environment).start()
    assert pod.main.run("ls /store") == "file"
    delete_image(daemon := pod.daemon())
    assert not Path(f"/proc/{daemon}/root{serve.__file__}").exists()
    cluster.namenode.restart()
    assert pod.main.run("cp /store/file /store/copy; wc -c </store/copy") == "300000"
    assert "No space left" in pod.main.run("head -c 10M /dev/zero >/store/$'too\\tbig'")
    until(lambda: r"too\tbig: the store is full" in driver.log.read_text())
    assert "Traceback" not in driver.log.read_text()
    assert pod.daemon() == daemon


def test_a_mounts_process_leaves_no_import_of_the_client_for_later():
    """The test above cannot reach them all, since some need a server that offers RDMA."""
    modules = ", ".join(["sys", "crail.mount.session", *serve.LATE_IMPORTS])
    program = f"import {modules}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    root, late = Path(crail.__path__[0]).parent, set()
    for name in loaded:
        if name.startswith("crail.") and (file := root / f"{name.replace('.', '/')}.py").exists():
            for function in ast.walk(ast.parse(file.read_text())):
                if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                    late |= {n.module for n in ast.walk(function) if isinstance(n, ast.ImportFrom)}
    # The client does without pyverbs if it cannot be imported.
    assert late - loaded == {"pyverbs"}


def test_the_store_is_checked_again_while_a_mount_is_served(cluster, tmp_path):
    fs = cluster.connect()
    fs.mkdir("/going")
    (token := tmp_path / "token").write_text(cluster.token)
    program = """if True:
        from crail_csi import serve
        serve._RECHECK_SECONDS = 1
        assert serve.problem_with("/going", token := serve.current_token()) is None
        print(flush=True)
        serve.keep_checking("/going", token)
    """
    environment = {"CRAIL_URL": cluster.url, "CRAIL_TOKEN_FILE": str(token)}
    with (output := tmp_path / "output").open("w") as file:
        command = [sys.executable, "-c", program]
        checker = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
    try:
        assert until(output.read_text) == "\n"
        fs.remove("/going")
        until(lambda: f"{serve.PROBLEM}'/going' does not exist" in output.read_text())
    finally:
        checker.kill()
        checker.wait()


def test_a_mount_ends_with_its_sandbox_and_comes_back_with_the_next(make_pod):
    pod = make_pod().start()
    assert pod.main.run("echo text >/store/kept") == ""
    pod.main.kill()
    pod.sandbox.kill()
    until(lambda: not pod.daemons())
    pod.start_sandbox()
    until(lambda: pod.layers() == 2)
    assert pod.start_container(user=0).main.run("cat /store/kept") == "text"


def test_a_dead_subpath_is_unmounted_so_that_the_kubelet_mounts_it_again(make_pod, tmp_path):
    pod = make_pod().start()
    assert pod.main.run("mkdir /store/sub") == ""
    ours, other = (pod.target.parents[3] / f"volume-subpaths/{v}/main/0" for v in ("store", "b"))
    for source, place in (pod.target / "sub", ours), (tmp_path, other):
        place.mkdir(parents=True)
        subprocess.run(["mount", "--bind", source, place], check=True)
    os.kill(pod.daemon(), signal.SIGKILL)
    until(lambda: pod.layers() == 2)
    assert (fuse.layers(str(ours)), fuse.layers(str(other))) == (0, 1)
    subprocess.run(["umount", "--lazy", other], check=True)


def test_a_volume_is_not_mounted_without_end(make_pod):
    pod = make_pod().start()
    for _ in range(fuse.MOST_LAYERS - 1):
        subprocess.run(["mount", "-c", "-t", "tmpfs", "layer", pod.target], check=True)
    os.kill(pod.daemon(), signal.SIGKILL)
    until(lambda: "mounted 100 times: replace the pod" in pod.await_problem())
    assert pod.layers() == fuse.MOST_LAYERS
    pod.unpublish()
    assert pod.layers() == 0


def test_a_mount_counts_toward_its_pods_memory(driver, make_pod):
    if not driver.is_v1:
        pytest.skip("with cgroup v2, a cgroup that has processes cannot limit those beneath it")
    pod = make_pod()
    (pod.cgroup / "memory.limit_in_bytes").write_text("12M")
    (pod.cgroup / "memory.swappiness").write_text("0")
    assert "ran out of memory" in pod.start_sandbox().await_problem()


def test_a_mount_follows_its_secret(make_cluster, make_pod, tmp_path):
    old, new, tokens = "the-first-token-of-this", "the-second-token-of-this", tmp_path / "tokens"
    tokens.write_text(f"{old}\naccept={new}\n")
    cluster = make_cluster(0)
    cluster.environment["CRAIL_TOKEN_FILE"] = str(tokens)
    cluster.namenode.restart()
    pod = make_pod({"CRAIL_URL": cluster.url, "CRAIL_TOKEN": old}).start()
    daemon = pod.daemon()

    pod.secret["CRAIL_TOKEN"] = "mistyped"
    assert "refuses the token" in pod.await_problem()
    assert pod.main.run("ls /store") == ""
    pod.secret["CRAIL_TOKEN"] = f"{new}\n"
    assert pod.publish() is None
    pod.secret["CRAIL_TOKEN"] = ""
    assert pod.publish().startswith("UNAVAILABLE: the volume's Secret has no CRAIL_TOKEN")
    tokens.write_text(new)
    cluster.namenode.restart()
    assert pod.main.run("echo text >/store/file") == ""
    assert (cluster.connect(token=new).get("/file"), pod.daemon()) == (b"text\n", daemon)


def test_with_the_store_down_a_killed_pod_ends_and_one_that_exits_keeps_its_data(cluster, make_pod):
    killed, exiting = make_pod().start(), make_pod().start()
    # The shell writes this without closing any descriptor, so only its exit publishes it.
    exiting.main.send("exec >/store/last; echo -n words; kill -STOP $$; exit")
    until(lambda: is_stopped(exiting.main.pid))
    cluster.namenode.pause()
    try:
        os.kill(exiting.main.pid, signal.SIGCONT)
        until(lambda: Process.find(exiting.main.pid).ending() == "exiting")
        # The shell itself waits for the mount, so that not even SIGKILL ends it.
        killed.main.send("echo more >/store/other")
        until(lambda: "request_wait_answer" in proc(killed.main.pid, "wchan"))
        until(lambda: unread_requests(cluster.namenode) >= 2)
        killed.main.kill()
        until(killed.main.has_ended)
        assert "cutting the mount" in killed.driver.log.read_text()
        killed.unpublish()
        assert (killed.layers(), killed.daemons()) == (0, [])
        assert not exiting.main.has_ended()
    finally:
        cluster.namenode.resume()
    until(exiting.main.has_ended)
    assert cluster.connect().get("/last") == b"words"
