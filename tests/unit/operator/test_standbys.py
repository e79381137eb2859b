"""Which NameNode's pod may go, and when its journal may be given up."""

import dataclasses

import pytest

from crail.wire.leadership import NameNode, Record
from crail.wire.status import NameNodeStatus, Status
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, condition, format_time
from crail_operator.api.resource import Resource
from crail_operator.manifests import failover, supporting
from crail_operator.manifests.pods import PodTemplate
from crail_operator.plan.actions import Create, Delete, ForgetNameNode, Patch, SetStatus
from crail_operator.plan.round import plan
from tests.lab.objects import LONG_AGO, namenode, node, stored
from tests.unit.operator.views import NOW, SETTINGS, new_pods, observed

REF = Ref(Kind.NameNode, "default", "demo")
IN_SYNC = "leader", "standby"


def name(ordinal):
    return f"demo-namenode-{ordinal}"


class World:
    """A cluster whose member N has the Nth role, and a volume that only node nN can reach."""

    def __init__(self, *roles, nodes=3, has_arbiter=True):
        self.spec = {"storage": {}, "replicas": len(roles)}
        resource = Resource.parse(stored(namenode(**self.spec)))
        self.resource = dataclasses.replace(resource, has_arbiter=has_arbiter)
        self.nodes = [node(f"n{number}") for number in range(nodes)]
        self.roles = dict(enumerate(roles))
        self.recorded = [n for n, role in self.roles.items() if role in IN_SYNC] * has_arbiter
        self.answer = None
        built = PodTemplate(self.resource, SETTINGS)
        self.pods = {n: self._pod(built, n, role in IN_SYNC) for n, role in self.roles.items()}
        self.claims = {n: self._claim(built, n) for n in self.roles}

    def _pod(self, built, n, is_ready):
        pod = built.member(n, f"n{n}", 0, cluster_id="c")
        pod["spec"]["nodeName"] = f"n{n}"
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": LONG_AGO}
        state = {"running": {"startedAt": LONG_AGO}}
        containers = [{"name": "crail", "containerID": "id", "state": state}]
        status = {"conditions": [ready], "containerStatuses": containers, "podIP": f"10.0.0.{n}"}
        return pod | {"status": status | {"phase": "Running"}}

    def _claim(self, built, n):
        notes = {names.CLUSTER_ID: "c", names.JOINED: "true"}
        claim = stored(supporting.claim(self.resource, built.server, n, notes))
        claim["spec"]["volumeName"] = f"v{n}"
        return claim | {"status": {"phase": "Bound"}}

    def observed(self):
        objects = supporting.token_secrets(self.resource, SETTINGS, "a-token-that-is-long-enough")
        objects.append(lease := failover.lease(self.resource))
        if ids := tuple(map(str, self.recorded)):
            members = tuple(NameNode(each, name(each), "") for each in ids)
            record = Record("c", 1, 1, ids[0], ids, members)
            lease["metadata"]["annotations"] = {names.RECORD: record.to_json()}
        entries = tuple(NameNodeStatus(name(n), "", role) for n, role in self.roles.items())
        answer = self.answer or (
            "leader" in self.roles.values() and Status("c", 1, 0, 0, (), (), entries)
        )
        near = {"key": "kubernetes.io/hostname", "operator": "In"}
        return observed(
            [namenode(**self.spec)],
            self.nodes,
            self.pods.values(),
            claims=list(self.claims.values()),
            volumes={
                f"v{n}": [{"matchExpressions": [near | {"values": [f"n{n}"]}]}] for n in range(3)
            },
            supporting={Ref.to(each): stored(each) for each in objects},
            stores={REF: answer} if answer else {},
        )

    def actions(self, kind):
        return [each for each in plan(self.observed())[0].actions if isinstance(each, kind)]

    def deleted(self):
        """Such as "Pod 1", with a ! if it is forced."""
        return [
            f"{target['kind'].removeprefix('PersistentVolume')} {target['metadata']['name'][-1]}"
            + "!" * force
            for target, force in self.actions(Delete)
        ]

    def placed(self):
        pods = (pod["metadata"] for pod in new_pods(self.observed()))
        return {int(pod["name"][-1]): pod["annotations"][names.NODE] for pod in pods}

    def restarted(self):
        patches = [
            each for each in self.actions(Patch) if "containers" in each.changes.get("spec", ())
        ]
        return [int(each.target["metadata"]["name"][-1]) for each in patches]

    def status(self):
        return self.actions(SetStatus)[0].status

    def reason(self, kind="Ready"):
        return condition({"status": self.status()}, kind)["reason"]

    def budget(self):
        created = (each.manifest for each in self.actions(Create))
        return next(m for m in created if m["kind"] == "PodDisruptionBudget")["spec"][
            "minAvailable"
        ]


def test_a_healthy_pair_shows_its_leader_and_lets_one_be_evicted_in_a_drain():
    world = World("standby", "leader")
    assert (world.status()["leader"], world.status()["inSync"]) == (name(1), 2)
    assert (world.reason(), world.reason("Degraded")) == ("Ready", "Healthy")
    assert (world.deleted(), world.budget()) == ([], 2)
    world.nodes[1] = node("n1", unschedulable=True)
    assert (world.reason(), world.budget()) == ("Ready", 1)


def test_a_member_whose_node_has_just_died_does_not_let_the_other_be_evicted():
    world = World("leader", "standby")  # Both pods stay ready.
    world.nodes[1] = node("n1", unschedulable=True)
    world.answer = "no answer in 3 s"
    assert world.budget() == 2
    world.answer, world.roles, world.recorded = None, {0: "away", 1: "leader"}, [1]
    assert (world.reason(), world.budget()) == ("DrainHeld", 2)


def test_a_member_that_is_not_in_sync_holds_no_drain():
    world = World("leader", "catching-up")
    world.nodes[1] = node("n1", unschedulable=True)
    assert world.budget() == 1


def test_a_leader_with_no_standby_is_degraded_and_holds_a_drain():
    world = World("leader", "catching-up")
    world.nodes[0] = node("n0", unschedulable=True)
    assert (world.reason(), world.reason("Degraded")) == ("DrainHeld", "NoStandby")
    assert World("leader").reason("Degraded") == "Healthy"


def test_one_member_founds_the_cluster_and_the_others_get_nodes_of_their_own():
    world = World("away", "away", "away", nodes=2)
    world.spec["placement"] = {"strategy": "Pack"}
    founder, claim = world.pods[0], world.claims[0]
    world.pods, world.claims, world.roles = {}, {}, {}
    assert list(world.placed()) == [0]
    world.pods, world.claims = {0: founder}, {0: claim}
    assert world.placed() == {}
    world.roles = {0: "leader"}
    assert world.placed() == {1: "n1"}


def test_a_lone_namenode_gets_its_lease_before_a_standby_starts():
    world = World("leader", has_arbiter=False)
    assert (world.deleted(), world.reason()) == ([], "Ready")
    world.spec["replicas"] = 2
    assert (world.deleted(), world.placed()) == (["Pod 0"], {})
    world.answer = "the client speaks protocol 2 and the server 1"
    assert (world.deleted(), world.placed()) == ([], {})
    world.pods.clear()
    assert all(map(failover.has_arbiter, new_pods(world.observed())))
    assert list(world.placed()) == [0]


@pytest.mark.parametrize("paused", [False, True])
def test_a_first_member_that_cannot_use_its_lease_can_go_back_to_running_alone(paused):
    world = World("away")
    world.spec |= {"replicas": 2, "paused": paused}
    assert (world.deleted(), world.placed()) == ([], {})
    world.spec["replicas"] = 1
    assert world.deleted() == ["Pod 0"]
    world.pods.clear()
    assert [failover.has_arbiter(pod) for pod in new_pods(world.observed())] == [False]


def test_a_template_that_withholds_the_token_leaves_the_namenode_running():
    world = World("leader", has_arbiter=False)
    world.spec |= {"replicas": 2, "podTemplate": {"spec": {"automountServiceAccountToken": False}}}
    assert (world.deleted(), world.reason()) == ([], "InvalidSpec")


def test_a_rollout_takes_the_leader_last_and_only_with_a_standby():
    world = World("standby", "leader")
    world.spec["image"] = "next"
    assert world.restarted() == [0]
    world.spec["sync"] = "interval"
    assert (world.deleted(), world.restarted()) == (["Pod 0"], [])
    del world.pods[0]
    world.roles[0] = "away"
    assert (world.deleted(), world.restarted()) == ([], [])


def test_members_that_could_not_join_each_other_restart_together():
    world = World("leader", "standby")
    world.spec["image"] = "next"
    world.answer = "the client speaks protocol 3 and the server 2"
    assert world.restarted() == [0, 1]


def test_scaling_down_keeps_a_journal_until_another_member_leads_without_it():
    world = World("catching-up", "leader")
    world.spec["replicas"] = 1
    assert world.deleted() == []
    world = World("standby", "leader")
    world.spec["replicas"] = 1
    assert world.deleted() == ["Pod 1"]
    del world.pods[1]
    world.roles = {0: "leader", 1: "away"}
    assert (world.deleted(), world.placed()) == ([], {})
    world.recorded = [0]
    assert world.deleted() == ["Claim 1"]
    del world.claims[1]
    assert world.actions(ForgetNameNode) == [ForgetNameNode(REF, name(1))]
    assert world.deleted() == []  # The one that is left keeps its pod, and so the Lease.


def test_a_surplus_member_that_alone_may_lead_is_started_again():
    world = World("away", "away")
    world.spec["replicas"], world.recorded = 1, [1]
    del world.pods[1]
    assert (world.deleted(), world.placed(), world.reason()) == ([], {1: "n1"}, "NoLeader")


def node_dies(world):
    world.nodes[1] = node("n1", ready=False)


def node_is_drained(world):
    world.nodes[1] = node("n1", unschedulable=True)
    del world.pods[1]


def node_is_deleted(world):
    del world.nodes[1], world.pods[1]


def volume_is_deleted(world):
    world.claims[1]["status"]["phase"] = "Lost"


def volume_is_damaged(world):
    state = {"waiting": {"reason": "CrashLoopBackOff"}}
    world.pods[1]["status"]["containerStatuses"][0]["state"] = state


LOSSES = {
    node_dies: ["Claim 1", "Pod 1!"],
    node_is_drained: ["Claim 1"],
    node_is_deleted: ["Claim 1"],
    volume_is_deleted: ["Claim 1", "Pod 1"],
    volume_is_damaged: ["Claim 1", "Pod 1"],
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_member_is_replaced_only_while_another_leads_without_it(loss):
    loss(world := World("leader", "away"))
    assert world.deleted() == LOSSES[loss]
    world.recorded = [0, 1]
    assert world.deleted() == []
    world.recorded, world.roles[0] = [0], "away"
    assert world.deleted() == []


@pytest.mark.parametrize("loss", [node_dies, node_is_drained])
def test_a_journal_is_kept_while_no_node_could_take_a_new_member(loss):
    loss(world := World("leader", "away", nodes=2))
    assert world.deleted() == []


def test_a_node_that_has_just_died_is_given_its_time():
    world = World("leader", "away")
    world.nodes[1] = node("n1", ready=False)
    world.nodes[1]["status"]["conditions"][0]["lastTransitionTime"] = format_time(NOW - 5)
    assert world.deleted() == []
    del world.pods[1]
    assert world.deleted() == []


def test_a_claim_that_never_worked_is_not_blamed():
    volume_is_damaged(world := World("leader", "away"))
    del world.claims[1]["metadata"]["annotations"][names.JOINED]
    assert world.deleted() == []


def test_a_lease_that_outlived_all_its_claims_is_not_used_for_a_new_cluster():
    world = World("leader", "standby")
    world.pods, world.claims, world.roles = {}, {}, {}
    assert [each.target["kind"] for each in world.actions(Delete)] == ["Lease"]
    assert world.placed() == {}


@pytest.mark.parametrize("has_arbiter", [False, True])
def test_a_users_backup_of_the_journal_is_not_taken_for_a_member(has_arbiter):
    world = World("leader", has_arbiter=has_arbiter)
    backup = Kind.PersistentVolumeClaim.manifest({"name": name(20240131)}, spec={})
    world.claims["backup"] = stored(backup)
    assert (world.deleted(), world.placed(), world.reason()) == ([], {}, "Ready")


def test_a_lone_journal_whose_claim_is_being_deleted_keeps_its_pod():
    world = World("leader", has_arbiter=False)
    world.claims[0]["metadata"]["deletionTimestamp"] = LONG_AGO
    del world.claims[0]["spec"]["volumeName"]  # Any node can reach it.
    assert world.budget() == 1
    world.spec["sync"] = "interval"
    assert (world.deleted(), world.reason()) == ([], "Ephemeral")


def test_a_deleted_lease_is_made_again_before_anything_else_is_done():
    world = World("leader", "standby")
    world.spec["sync"] = "interval"
    del (seen := world.observed()).supporting[Ref.to(failover.lease(world.resource))]
    actions = plan(seen)[0].actions
    created = {each.manifest["kind"] for each in actions if isinstance(each, Create)}
    assert created & {"Lease", "Role"} == {"Lease"}
    assert not any(isinstance(each, Delete) for each in actions)
