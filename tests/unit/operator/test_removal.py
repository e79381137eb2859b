"""When a DataNode's pod may go: the moments that are too brief to catch on a real cluster."""

import pytest

from crail.wire.status import MemberStatus, Status
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, format_time
from crail_operator.plan.actions import Delete, Patch, SetDraining
from crail_operator.plan.round import plan
from tests.lab.objects import LONG_AGO, datanode, namenode, node, objectserver
from tests.unit.operator.views import NOW, observed, template


def running(ordinal, marked=False, recorded=True, started=LONG_AGO, ready=True):
    pod = template(datanode()).member(ordinal, f"n{ordinal}", 0, cluster_id="c")
    pod["spec"]["nodeName"] = f"n{ordinal}"
    pod["metadata"]["annotations"] |= {
        names.LEAVING: "replicas" if marked else "",
        names.MEMBER_ID: f"id{ordinal}" if recorded else "",
    }
    state = {"name": "crail", "containerID": "c://1", "state": {"running": {"startedAt": started}}}
    status = {
        "podIPs": [{"ip": f"10.0.0.{ordinal}"}],
        "containerStatuses": [state],
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    return pod | {"status": status}


def listed(ordinal, state="live", used=4096, id=None):
    name, address = f"demo-datanode-{ordinal}", f"10.0.0.{ordinal}:9061"
    return MemberStatus(id or f"id{ordinal}", name, "", "", 0, state, 1 << 26, used, 0, address, ())


def steps(pods, store, nodes=(), replication=1, missing=0, **spec):
    """What the plan does to pods and to the store."""
    fields = (
        dict.fromkeys(Status._fields, 0)
        | Status._field_defaults
        | {"cluster_id": "c", "datanodes": store, "missing": missing}
    )
    seen = observed(
        [namenode(replication=replication), datanode(**{"replicas": len(pods)} | spec)],
        [*(node(f"n{number}") for number in range(3)), *nodes],
        pods,
        stores={Ref(Kind.NameNode, "default", "demo"): Status(**fields) if store else "down"},
    )
    found = []
    for action in next(b for b in plan(seen) if b.subject["kind"] == "DataNode").actions:
        match action:
            case Delete(target, force):
                found.append(f"{'kill' if force else 'delete'} {target['metadata']['name'][-1]}")
            case SetDraining(_, member_id, draining):
                found.append(f"{'drain' if draining else 'undrain'} {member_id}")
            case Patch(target, {"metadata": {"annotations": {names.LEAVING: why}}}):
                found.append(f"{'mark' if why else 'unmark'} {target['metadata']['name'][-1]}")
            case Patch(_, {"metadata": {"labels": {names.EVICTABLE: since}}}):
                found.append("release" if since else "guard")
    return found


@pytest.mark.parametrize(
    ("last", "entries", "expected"),
    [
        (running(1), [listed(1)], ["mark 1", "drain id1"]),
        (running(1, marked=True), [listed(1)], ["drain id1"]),
        (running(1, marked=True), [listed(1, "draining", used=0)], []),
        (running(1, marked=True), [listed(1, "drained", used=0)], ["delete 1"]),
        (running(1, marked=True, ready=False), [listed(1, "dead")], ["drain id1"]),
        # An earlier, drained member of the same name and address says nothing of this one.
        (running(1, True), [listed(1, "drained", 0, "old"), listed(1, "dead")], ["drain id1"]),
        (
            running(1, recorded=False),
            [listed(1, "drained", 0, "old"), listed(1, "dead")],
            ["mark 1", "drain id1"],
        ),
        (running(1, recorded=False, ready=False, started=format_time(NOW - 2)), [], []),
        (running(1, recorded=False, ready=False), [], ["delete 1"]),
    ],
)
def test_a_surplus_member_goes_only_once_it_holds_nothing(last, entries, expected):
    assert steps([running(0), last], [listed(0), *entries], replicas=1) == expected


def test_nothing_goes_while_the_namenode_is_silent():
    pods = [running(0, marked=True), running(1, recorded=False), running(2)]
    assert steps(pods, None, [node("n2", ready=False)], replicas=0) == []


def test_one_goes_at_a_time_but_an_empty_one_never_blocks_its_node():
    pods = [running(0), running(1), running(2, marked=True)]
    cordoned = [node(name, unschedulable=True) for name in ("n0", "n1")]
    store = [listed(0, used=0), listed(1), listed(2, "draining")]
    assert steps(pods, store, cordoned, replicas=2) == ["mark 0", "drain id0"]


def test_a_change_waits_until_the_last_replacement_serves():
    replacement = running(1, recorded=False, ready=False, started=format_time(NOW))
    replacement["metadata"]["annotations"][names.DIGEST] = template(datanode(tier=2)).digest
    assert steps([running(0), replacement], [listed(0)], tier=2) == []
    replacement["status"] = running(1)["status"]
    assert steps([running(0), replacement], [listed(0), listed(1)], tier=2) == [
        "mark 0",
        "drain id0",
    ]


def test_a_drain_that_cannot_finish_is_not_begun():
    pods, cordoned = [running(0), running(1)], [node("n1", unschedulable=True)]
    assert steps(pods, [listed(0, used=1 << 26), listed(1)], cordoned) == []
    assert steps(pods, [listed(0), listed(1)], cordoned, replication=2) == []
    assert steps(pods, [listed(0), listed(1, used=0)], cordoned, 2) == ["mark 1", "drain id1"]


def test_caches_hold_up_no_drain():
    pods, cordoned = [running(0), running(1)], [node("n1", unschedulable=True)]
    full = [listed(n, used=1 << 26)._replace(cached=3 << 24) for n in range(2)]
    assert steps(pods, full, cordoned) == ["mark 1", "drain id1"]


def test_copies_that_follow_the_hosts_need_no_room_on_the_last_host():
    pods, cordoned = [running(0), running(1)], [node("n1", unschedulable=True)]
    full = [listed(n, used=1 << 26)._replace(location=f"n{n}") for n in range(3)]
    assert steps(pods, full[:2], cordoned, replication=None) == ["mark 1", "drain id1"]
    assert steps(pods, full[:2], cordoned, replication=1) == []
    assert steps(pods, full, cordoned, replication=None) == []
    assert steps(pods[1:], full[1:2], cordoned, replication=None, replicas=2) == []


def test_a_drained_member_on_a_cordoned_node_is_first_left_to_eviction():
    pods, cordoned = [running(0), running(1, marked=True)], [node("n1", unschedulable=True)]
    store = [listed(0), listed(1, "drained", used=0)]
    pods[1]["status"]["phase"] = "Running"
    assert steps(pods, store, cordoned) == ["release"]
    pods[1]["metadata"]["labels"][names.EVICTABLE] = str(NOW - 5)
    assert steps(pods, store, cordoned) == []
    assert steps(pods, store) == ["guard", "undrain id1", "unmark 1"]
    pods[1]["metadata"]["labels"][names.EVICTABLE] = str(NOW - 15)
    assert steps(pods, store, cordoned) == ["delete 1"]


def test_our_drain_is_undone_and_an_admins_is_not():
    pods, store = (
        [running(0), running(1, marked=True)],
        [listed(0, "draining"), listed(1, "drained")],
    )
    assert steps(pods, store) == ["undrain id1", "unmark 1"]


def test_a_member_on_a_dead_node_is_drained_if_it_still_answers():
    pods, dead = [running(0), running(1)], [node("n1", ready=False)]
    assert steps(pods, [listed(0), listed(1)], dead) == ["mark 1", "drain id1"]


@pytest.mark.parametrize(("silence", "killed"), [(None, False), (5, False), (121, True)])
def test_a_member_on_a_dead_node_is_given_up_only_after_a_long_silence(silence, killed):
    pods, dead = [running(0), running(1, marked=True, ready=False)], [node("n1", ready=False)]
    if silence:
        pods[1]["metadata"]["annotations"][names.SILENT_SINCE] = format_time(NOW - silence)
    assert ("kill 1" in steps(pods, [listed(0), listed(1, "dead")], dead)) == killed


@pytest.mark.parametrize(
    ("replication", "missing", "killed"),
    [(None, 0, True), (None, 1, False), (2, 1, False), (1, 1, True)],
)
def test_last_copies_in_memory_wait_for_their_node_unless_one_copy_was_asked_for(
    replication, missing, killed
):
    pods, dead = [running(0), running(1, marked=True, ready=False)], [node("n1", ready=False)]
    pods[1]["metadata"]["annotations"][names.SILENT_SINCE] = format_time(NOW - 3600)
    done = steps(pods, [listed(0), listed(1, "dead")], dead, replication, missing)
    assert done == ["drain id1", "kill 1"][: 1 + killed]


def test_a_member_that_advertises_another_address_is_still_drained():
    pods = [running(0, recorded=False), running(1, recorded=False)]
    store = [listed(number)._replace(address="192.0.2.1:9061") for number in range(2)]
    assert steps(pods, store, tier=2) == ["mark 1", "drain id1"]
    assert steps([running(0), running(1, recorded=False, ready=False)], store, replicas=1) == []


def test_a_moment_without_a_connection_begins_no_drain_that_would_stick():
    assert steps([running(0, ready=False)], [listed(0, "dead")], tier=2) == []


def test_a_drain_waits_for_one_of_another_resource():
    other = listed(2, "draining")._replace(name="disks-datanode-0")
    pods, store = [running(0), running(1)], [listed(0), listed(1)]
    assert steps(pods, [*store, other], replicas=1) == []
    assert steps(pods, [*store, other._replace(lacking=1)], replicas=1) == ["mark 1", "drain id1"]


def test_objectservers_are_not_all_replaced_while_the_namenode_is_away():
    built = (template(objectserver()).member(number, "n0", number) for number in range(2))
    pods = [pod | {"status": running(0, ready=False)["status"]} for pod in built]
    for pod in pods:
        pod["spec"]["nodeName"] = "n0"
    seen = observed(
        [namenode(), objectserver(replicas=2, rpc={"polling": True})], [node("n0")], pods
    )
    assert not [a for batch in plan(seen) for a in batch.actions if isinstance(a, Delete)]


def test_a_pending_pod_whose_claim_is_gone_is_made_anew():
    pending = template(datanode(medium="Disk")).member(0, "n0", 0)
    assert steps([pending], None, medium="Disk") == ["delete 0"]
