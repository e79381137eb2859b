"""examples/shuffle-job.yaml, looked at through examples/shell-pod.yaml."""

import json

from tests.kube.nodes.cluster import all_ready, on
from tests.kube.nodes.examples import EXAMPLES, example
from tests.lab.objects import datanode, namenode
from tests.sales import expected_answer
from tests.waiting import until


def test_the_shuffle_runs_near_its_input_and_is_right_with_a_worker_killed_half_way(kube, hosts):
    def crail(*arguments, stdin=None):
        attach = ["-i"] if stdin else []
        return kube.kubectl("exec", *attach, "shell", "--", "crail", *arguments, stdin=stdin)

    def workers(phase):
        return kube.items("pods", "-l=job-name=shuffle", f"--field-selector=status.phase={phase}")

    def mapped(pod):
        return [line for line in kube.kubectl("logs", pod).splitlines() if "mapping" in line]

    kube.apply(namenode(), datanode(replicas=3))
    all_ready(kube)
    kube.apply(example("shell-pod.yaml"))
    kube.kubectl("wait", "--for=condition=Ready", "pod/shell", "--timeout=90s")
    kube.kubectl("create", "configmap", "shuffle", "--from-file", EXAMPLES / "shuffle.py")
    writer = example("shuffle-input-job.yaml")
    writer["spec"]["template"]["spec"] |= on(hosts[1])
    kube.apply(writer)
    kube.kubectl("wait", "--for=condition=Complete", "job/shuffle-input", "--timeout=120s")
    kube.apply(example("shuffle-job.yaml"))

    victim = min(until(lambda: workers("Running"), timeout=120, what="a worker"))
    until(lambda: len(mapped(victim)) >= 6, what="the worker to be well under way")
    kube.kubectl("delete", "pod", victim, "--now")
    done_by_then = len(crail("ls", "/sales/parts/0").split())
    kube.kubectl("wait", "--for=condition=Complete", "job/shuffle", "--timeout=180s")
    assert 5 <= done_by_then < len(crail("ls", "/sales/parts/0").split())
    assert kube.get("job/shuffle")["status"]["failed"] == 1
    assert {pod["spec"]["nodeName"] for pod in workers("Succeeded").values()} == {hosts[1]}

    days = [entry["path"] for entry in json.loads(crail("ls", "--json", "/sales/days"))]
    sales = crail("cat", *days)
    answers = [kube.kubectl("logs", pod).splitlines()[-1] for pod in workers("Succeeded")]
    assert answers == [expected_answer(crail("cat", "/sales/shops"), sales)] * 3

    crail("cp", "-", "crail:///from-outside", stdin=sales)
    assert crail("cat", "/from-outside") == sales
