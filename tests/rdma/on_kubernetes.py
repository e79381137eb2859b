"""`make rdma-kube`: the operator's own pods move a job's bytes by RDMA, as a user would have it.

The control plane and the operator run on a node made of namespaces. The servers and the job run on
two emulated nodes, each with its own kernel, kubelet, containerd, device plugin and Soft-RoCE.
"""

import ast
import json
import re
import sys
import time

import yaml

from tests.lab.kube import ROOT, CommandError, running_lab, why_no_lab
from tests.waiting import until

IMAGE = "crail-operator:0.2.0"
DEVICE = "rdma/hca"
MEMBERS = "-l=app.kubernetes.io/managed-by=crail-operator"
# While this directory is there, the job reads again and again.
MARKER = "/keep-reading"
KILL_THE_DATANODE = """
import os, pathlib
for process in pathlib.Path("/proc").glob("[0-9]*"):
    if b"\\0crail\\0datanode\\0" in (process / "cmdline").read_bytes():
        os.kill(int(process.name), 9)
"""

began = time.monotonic()


def say(text):
    print(f"\n[{time.monotonic() - began:3.0f} s] {text}")


def require(condition, claim):
    if not condition:
        raise AssertionError(f"it is not true that {claim}")
    print(f"ok: {claim}")


def show(kube, command):
    print(f"$ {command}")
    print(output := kube.run(*command.split()), end="")
    return output


def wait(condition, what):
    return until(condition, timeout=300, what=what, interval=2)


def example_job():
    return yaml.safe_load((ROOT / "examples/rdma-job.yaml").read_text())


def run_pod(kube, name, spec):
    """Its output and exit status."""
    kube.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})

    def ended():
        containers = kube.get(f"pod/{name}")["status"].get("containerStatuses", ())
        return next((container["state"].get("terminated") for container in containers), None)

    status = wait(ended, f"pod {name} to end")["exitCode"]
    output = kube.kubectl("logs", name)
    kube.kubectl("delete", "pod", name)
    return output, status


def install(kube):
    say("building the image")
    kube.control("base-image")
    kube.control("build", ROOT, IMAGE)
    show(
        kube,
        "helm install crail-operator charts/crail-operator"
        " --namespace crail-system --create-namespace --wait",
    )
    say("booting two nodes with Soft-RoCE, whose containers may lock 64 KiB")
    kube.control("add-rdma-nodes")


def start_servers(kube):
    say("starting the servers")
    show(kube, "kubectl apply -f examples/rdma-cluster.yaml")
    show(kube, "kubectl wait --for condition=Ready -f examples/rdma-cluster.yaml --timeout 5m")
    show(kube, "kubectl get pods -o wide")
    for name in kube.items("pods", MEMBERS):
        status = kube.kubectl("exec", name, "--", "cat", "/proc/1/status")
        user, capabilities = (
            re.search(rf"^{field}:\s*(\w+)", status, re.M)[1] for field in ("Uid", "CapEff")
        )
        print(name, *re.findall("RDMA uses .*", kube.kubectl("logs", name)), sep=": ")
        require(
            user == "10001" and int(capabilities, 16) == 1 << 14,
            f"{name} runs as user 10001, with IPC_LOCK alone",
        )


def check_doctor(kube):
    say("a job's pod that forgets IPC_LOCK, then one that has it")
    spec = example_job()["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    del spec["volumes"], container["volumeMounts"]
    capabilities = container["securityContext"]["capabilities"]
    added = capabilities.pop("add")
    container["command"] = ["crail", "doctor", "--json"]
    output, status = run_pod(kube, "doctor", spec)
    (lock,) = (check for check in json.loads(output)["checks"] if check["check"] == "lock limit")
    print(f"lock limit: {lock['detail']}")
    require(
        status == 1 and re.search("65536 bytes.*add IPC_LOCK.*python3-rdma", lock["detail"]),
        "crail doctor fails, and names what the example has",
    )
    capabilities["add"] = added
    container["command"] = ["python3-rdma", "-m", "crail", "doctor"]
    output, status = run_pod(kube, "doctor", spec)
    print(output, end="")
    require(status == 0, "crail doctor passes")


def reads(kube):
    """The client's counters after each time that the job has read everything."""
    status = kube.get("job/round-trip")["status"]
    if status.get("failed"):
        raise AssertionError(f"the job failed:\n{kube.kubectl('logs', 'job/round-trip')}")
    if not (status.get("ready") or status.get("succeeded")):
        return []
    found = re.findall(
        r"every byte is the same.*: (\{.*\})", kube.kubectl("logs", "job/round-trip")
    )
    return list(map(ast.literal_eval, found))


def start_job(kube):
    say("running the job")
    show(kube, "kubectl create configmap round-trip --from-file examples/round_trip.py")
    job = example_job()
    job["spec"]["template"]["spec"]["containers"][0]["env"] = [
        {"name": "READ_WHILE", "value": MARKER}
    ]
    print(f"$ kubectl apply -f examples/rdma-job.yaml    # with READ_WHILE={MARKER}")
    print(kube.apply(job), end="")
    wait(lambda: reads(kube), "the job to read everything once")
    show(kube, "kubectl get crailnodes")
    nodes = kube.items("crailnodes").values()
    taken = sum(int(node["status"]["used"].get(DEVICE, 0)) for node in nodes)
    require(taken == 5, f"five units of {DEVICE} are taken, by four servers and the job")


def kill_a_datanode(kube):
    (job,) = kube.items("pods", "-l=job-name=round-trip").values()
    pods = kube.pods("datanode")
    name = next(name for name in pods if pods[name]["spec"]["nodeName"] != job["spec"]["nodeName"])
    node = pods[name]["spec"]["nodeName"]
    say(f"killing the container of {name} on {node}, while the job reads on the other node")
    killer = {"name": "kill", "image": IMAGE, "command": ["python3", "-c", KILL_THE_DATANODE]}
    on_the_node = {"nodeName": node, "hostPID": True, "hostNetwork": True}
    run_pod(kube, "kill", {"containers": [killer], "restartPolicy": "Never", **on_the_node})

    def back():
        (container,) = kube.get(f"pod/{name}")["status"]["containerStatuses"]
        return container["ready"] and container["lastState"].get("terminated")

    require(
        wait(back, f"{name} to come back")["exitCode"] == 137, "it died of SIGKILL, and is back"
    )


def finish_job(kube):
    say("letting the job end, after one more whole read")
    before = len(reads(kube))
    show(kube, f"kubectl exec demo-namenode-0 -- crail rm -r {MARKER}")
    wait(lambda: reads(kube) and kube.get("job/round-trip")["status"].get("succeeded"), "its end")
    output = show(kube, "kubectl logs job/round-trip")
    counters = reads(kube)
    size = int(re.search(r"user 10001 stored \d+ files of (\d+) bytes", output)[1])
    require(len(counters) > before, "the job, not as root, read every byte after the restart")
    moved = counters[-1]
    require(
        moved["rdma"] > size * len(counters) and moved["tcp"] == moved["shm"] == 0,
        "every block went by RDMA",
    )
    show(kube, "kubectl get namenodes,datanodes,objectservers,pods,jobs")


def main():
    if reason := why_no_lab(nodes=1):
        sys.exit(reason)
    say("starting Kubernetes; the first time, its tools are installed")
    with running_lab(nodes=1) as kube:
        try:
            for step in (
                install,
                start_servers,
                check_doctor,
                start_job,
                kill_a_datanode,
                finish_job,
            ):
                step(kube)
        except (AssertionError, CommandError) as error:
            print(kube.kubectl("get", "nodes,crail,pods,events", "-o=wide"))
            for log in sorted(kube.lab.glob("log/rdma*.log")):
                print(f"--- the end of {log.name}", *log.read_text().splitlines()[-15:], sep="\n")
            sys.exit(f"FAILED: {error}")
    say("all of it held")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
