"""The CSI volume through the real kubelet, in a namespace of the `restricted` level."""

import base64
import json

import pytest
import yaml

from crail_operator.api.objects import dig
from tests.kube.nodes.cluster import all_ready, install_operator, on
from tests.kube.nodes.examples import example
from tests.lab.kube import IMAGE, POLL, SYSTEM, CommandError
from tests.lab.objects import OWN_TOKEN, datanode, namenode, token_secret
from tests.manual import examples
from tests.waiting import until

DRIVER = "daemonset/crail-operator-csi"
# Run in the driver's pod, which sees the node's processes. It prints those in a pod's mount cgroup.
DAEMONS = 'cat $(find /cgroups -path "*/crail-mount-*/cgroup.procs" | grep "$0")'


def example_on(name, host):
    manifest = example(name)
    spec = manifest["spec"].get("template", manifest)["spec"]
    spec["containers"][0]["image"] = IMAGE  # The lab cannot pull Debian's.
    spec |= on(host)
    return manifest


def idle_pod(name, host, user=4321, source=None, **csi):
    pod = example_on("volume-shell-pod.yaml", host)
    pod["metadata"]["name"], spec = name, pod["spec"]
    spec["securityContext"] |= {"runAsUser": user, "fsGroup": user}
    (container,) = spec["containers"]
    idle = "until [ -e /tmp/end ]; do sleep 1; done"
    container |= {"args": [idle], "resources": {"limits": {"memory": "300Mi"}}}
    mounts = container["volumeMounts"]
    mounts.append(mounts[0] | {"mountPath": "/view", "readOnly": True})
    spec["volumes"] = [{"name": "store"} | (source or {"csi": spec["volumes"][0]["csi"] | csi})]
    return pod


def with_subpath(pod):
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    mounts.append(mounts[0] | {"mountPath": "/sub", "subPath": "part"})
    return pod


def brief_pod(host):
    """It has an init container and two volumes, and ends without closing its file."""
    pod = idle_pod("brief", host)
    spec = pod["spec"]
    (volume,), (container,) = spec["volumes"], spec["containers"]
    team = volume["csi"] | {"volumeAttributes": {"path": "/team-a"}}
    spec["volumes"].append({"name": "team", "csi": team})
    container["volumeMounts"].append({"name": "team", "mountPath": "/team"})
    container["args"] = ["read -r word </store/first; exec >/team/last; echo $word"]
    first = container | {"name": "first", "args": ["echo brief >/store/first"]}
    spec |= {"initContainers": [first], "restartPolicy": "Never"}
    return pod


def manuals_volume_and_claim(namespace):
    (text,) = (each for each in examples("volume.md", "yaml") if "kind: PersistentVolume\n" in each)
    volume, claim = yaml.safe_load_all(text)
    volume["spec"]["csi"]["nodePublishSecretRef"]["namespace"] = namespace
    volume["spec"]["claimRef"]["namespace"] = f"{namespace}-users"
    return volume, claim


def client_secret(data, name="demo-client"):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


@pytest.fixture
def users(kube, hosts):
    """A namespace for users' pods, beside that of the store. The driver runs on one node."""
    pinned = rf"csi.nodeSelector.kubernetes\.io/hostname={hosts[1]}"
    install_operator(kube, hosts[0], settings=["csi.enabled=true", pinned])
    users = kube.within(f"{kube.namespace}-users")
    kube.kubectl("create", "namespace", users.namespace)
    kube.kubectl("label", "ns", users.namespace, "pod-security.kubernetes.io/enforce=restricted")
    yield users
    print(users.kubectl("get", "pods,events", "-o=wide"))
    print(kube.within(SYSTEM).kubectl("logs", DRIVER))
    users.discard_namespace()
    kube.kubectl("delete", "persistentvolume/team-a", "--wait=false", "--ignore-not-found")
    install_operator(kube, hosts[0])


def test_pods_share_files_through_volumes(kube, users, hosts):
    system, host = kube.within(SYSTEM), hosts[1]

    def sh(pod, script):
        return users.kubectl("exec", pod, "--", "sh", "-ec", f"{{ {script}; }} 2>&1").strip()

    def works(pod):
        return sh(pod, "cat /store/note || true") == "shared"

    def on_node(script, *arguments):
        return system.kubectl("exec", DRIVER, "--", "sh", "-ec", script, *arguments)

    def daemon(pod):
        uid = users.get(f"pod/{pod}")["metadata"]["uid"]
        (pid,) = on_node(DAEMONS, uid.replace("-", ".")).split()
        return pid

    def crail(*arguments):
        return kube.kubectl("exec", "demo-namenode-0", "--", "crail", *arguments)

    def sync(*pods):
        """The kubelet would get round to these pods only after a minute or so."""
        users.kubectl("annotate", "pod", *pods, "--overwrite", f"synced={next(syncs)}")

    def told(pod, cause):
        sync(pod)
        return any(cause in message for message in users.events("FailedMount"))

    syncs = iter(range(10_000))
    kube.apply(
        token_secret("the first token of mine"),
        namenode(tokenSecretRef=OWN_TOKEN, placement=on(hosts[0])),
        datanode(localAccess=True, placement=on(host)),
        datanode("far", placement=on(hosts[0])),
    )
    all_ready(kube, "namenode/demo", "datanode/demo", "datanode/far")
    system.kubectl("rollout", "status", DRIVER, "--timeout=2m")
    crail("mkdir", "/team-a")
    secret = kube.get("secret/demo-client")["data"]
    volume, claim = manuals_volume_and_claim(kube.namespace)
    claimed = {"persistentVolumeClaim": {"claimName": claim["metadata"]["name"]}}
    users.apply(
        client_secret(secret),
        client_secret(secret | {"CRAIL_TOKEN": base64.b64encode(b"no").decode()}, "wrong"),
        *(volume, claim),
        example_on("volume-shell-pod.yaml", host),
        example_on("volume-job.yaml", hosts[0]),
        with_subpath(idle_pod("claimant", host, user=2_000_000_000, source=claimed)),
        brief_pod(host),
        idle_pod("reader", host, readOnly=True, volumeAttributes={"path": "/team-a"}),
        idle_pod("wrong-path", host, volumeAttributes={"path": "/team-b"}),
        idle_pod("wrong-token", host, nodePublishSecretRef={"name": "wrong"}),
    )

    until(lambda: told("wrong-path", "'/team-b' does not exist"), 120, interval=1)
    until(lambda: told("wrong-token", "refuses the token"), interval=1)
    assert dig(users.get("pod/wrong-token"), "status", "phase") == "Pending"
    users.kubectl("delete", "pod", "wrong-token", "--wait=false")
    crail("mkdir", "/team-b")

    # The example, and then the same directory inline and by a claim.
    users.kubectl("wait", "--for=condition=Complete", "job/count-words", "--timeout=2m")
    pods = "pod/texts", "pod/claimant", "pod/reader"
    users.kubectl("wait", "--for=condition=Ready", *pods, "--timeout=2m")
    count = sh("texts", r"cat /usr/share/common-licenses/* | tr -s '[:space:]' '\n' | grep -cx the")
    until(lambda: users.kubectl("logs", "texts").startswith(f"{count} the\n"), interval=POLL)
    sh("claimant", "echo shared >/store/note; seq 500000 >/store/numbers")
    assert sh("reader", "tail -n 1 /store/numbers") == "500000"
    with pytest.raises(CommandError, match="Read-only file system"):
        sh("reader", "touch /store/note")
    users.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/brief", "--timeout=2m")
    assert sh("reader", "cat /store/last") == "brief"

    # The file was written to the DataNode on this node, and is read from its memory.
    blocks = json.loads(crail("stat", "--json", "/team-a/numbers"))["blocks"]
    assert {tuple(block["locations"]) for block in blocks} == {(host,)}
    reader = daemon("reader")
    assert "/var/lib/crail/arena" in on_node(f"cat /proc/{reader}/maps")
    if kube.lab:  # In kind, a node's /sys is read-only.
        assert sh("reader", "cat /sys/class/bdi/$(mountpoint -d /store)/read_ahead_kb") == "1024"
    assert "CapPrm:\t0000000000000000" in on_node(f"cat /proc/{reader}/status")
    assert on_node(f"readlink /proc/{reader}/ns/net").strip() == sh(
        "reader", "readlink /proc/self/ns/net"
    )

    # The driver's pod is replaced, as in an upgrade, while the token changes.
    kube.apply(token_secret("the second token of mine"))
    claimant = daemon("claimant")
    system.kubectl("rollout", "restart", DRIVER)
    assert works("reader")
    system.kubectl("rollout", "status", DRIVER, "--timeout=2m")
    until(lambda: dig(kube.get("namenode/demo"), "status", "oldTokenUntil"), interval=POLL)
    users.apply(client_secret(kube.get("secret/demo-client")["data"]))

    def has_new_token(pod, pid):
        sync(pod)
        return "second" in on_node(f"cat /proc/{pid}/root/etc/crail/token")

    until(lambda: has_new_token("claimant", claimant), interval=1)
    until(lambda: has_new_token("reader", reader), interval=1)
    kube.patch("namenode/demo", {"spec": {"tokenGraceSeconds": 0}})
    all_ready(kube)
    assert works("claimant")
    assert (daemon("reader"), daemon("claimant")) == (reader, claimant)

    on_node(f"kill -KILL {claimant}")
    until(lambda: works("claimant"), interval=POLL)
    sh("claimant", "cp /view/note /store/copy")
    with pytest.raises(CommandError, match="Read-only file system"):
        sh("claimant", "touch /view/note")
    # Its subPath works again once the container has restarted.
    sh("claimant", "cp /store/note /store/part; touch /tmp/end")
    restarted = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1"
    users.kubectl("wait", restarted, "pod/claimant", "--timeout=1m")
    assert sh("claimant", "cat /sub/note") == "shared"
    users.kubectl("wait", "--for=condition=Ready", "pod/wrong-path", "--timeout=2m")
    assert "token of mine" not in system.kubectl("logs", DRIVER)

    # With the store gone, and a program that waits for it, the pods still go.
    kube.kubectl("delete", "namenode/demo", "datanode/demo", "datanode/far", "--wait=false")
    kube.kubectl("delete", "pods", "--all", "--grace-period=1")
    sh("claimant", "cat /store/numbers >/dev/null 2>&1 & true")
    users.kubectl("delete", "pods", "--all", "--timeout=90s")
    assert on_node("ls /run/crail-csi; grep fuse.crail /proc/self/mountinfo || true") == ""
