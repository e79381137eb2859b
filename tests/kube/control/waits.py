"""What several tests wait for."""

from crail_operator.api.objects import dig
from tests.lab.kube import POLL
from tests.waiting import until


def scheduled(kube, count, component="datanode"):
    """The node of each pod, once there are just `count` and the scheduler has bound them."""
    found = {}

    def bound():
        found.clear()
        found.update({name: p["spec"].get("nodeName") for name, p in kube.pods(component).items()})
        return len(found) == count and all(found.values())

    until(bound, timeout=60, what=f"{count} scheduled {component} pods", interval=POLL)
    return found


def uids(kube):
    return {name: pod["metadata"]["uid"] for name, pod in kube.items("pods").items()}


def crailnode(kube, name, holds=lambda status: True):
    """The CrailNode's status, once `holds` for it."""

    def reached():
        seen[:] = [dig(kube.get(f"crailnode/{name}"), "status")]
        return seen[0] and holds(seen[0])

    seen = []
    until(reached, timeout=30, what=[f"CrailNode {name} to change from", seen])
    return seen[0]


def rounds_pass(kube, operator, count=2):
    def rounds():
        lines = kube.fetch(operator.metrics).splitlines()
        return next(float(n.split()[1]) for n in lines if "round_seconds_count" in n)

    start = rounds()
    until(lambda: rounds() >= start + count, timeout=60, what=f"{count} rounds", interval=POLL)
