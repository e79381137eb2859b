"""Random changes to a cluster that holds data. None may cost a block, and each must end."""

import base64
import dataclasses

import pytest

from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, annotation, condition
from crail_operator.plan.actions import Write
from tests.lab.objects import datanode, namenode, node
from tests.unit.operator.simulation import CLAIM, MIB, NAMENODE, Simulation

DATANODE = Ref(Kind.DataNode, "default", "demo")
OWN_TOKEN, CLIENT_SECRET = (Ref(Kind.Secret, "default", name) for name in ("own", "demo-client"))
CHANGES = "scale", "pod", "policy", "again", "cordon", "upgrade", "pause", "token", "kill"


def set_token(world):
    token = base64.b64encode(world.dice.randbytes(16).hex().encode()).decode()
    world.objects[OWN_TOKEN] = Kind.Secret.manifest({"name": "own"}, data={"CRAIL_TOKEN": token})


def change_something(world, is_disk):
    dice, spec = world.dice, world.objects[DATANODE]["spec"]
    match dice.choice(CHANGES):
        case "scale":
            world.edit(DATANODE, replicas=dice.randrange(4))
        case "pod" if dice.random() < 0.3:
            world.edit(NAMENODE, sync=dice.choice(["always", "interval"]))
        case "pod":
            world.edit(DATANODE, capacity=dice.choice(["32Mi", "64Mi"]), tier=dice.randrange(2))
        case "policy":
            world.edit(DATANODE, deletionPolicy=dice.choice(["Retain", "Delete"]))
        case "again" if dice.random() < 0.5:
            world.recreate(NAMENODE, orphan=dice.random() < 0.5)
        case "again" if is_disk and spec.get("deletionPolicy") != "Delete":
            world.round()  # A change of policy takes effect only once the operator has seen it.
            world.recreate(DATANODE, orphan=dice.random() < 0.5)
        case "again":
            world.recreate(DATANODE, orphan=True)
        case "cordon":
            dice.choice(world.all(Kind.Node))["spec"]["unschedulable"] = dice.random() < 0.7
        case "upgrade":
            policy, image = dice.choice(["Always", "IfNotPresent"]), f"crail:{dice.randrange(3)}"
            changes = {"image": image, "image_pull_policy": policy}
            world.settings = dataclasses.replace(world.settings, **changes)
        case "pause":
            world.edit(NAMENODE, paused=dice.random() < 0.6)
        case "token":
            set_token(world)
        case "kill":
            for pod in world.members():
                if not world.holds_data(pod) and dice.random() < 0.3:
                    world.delete(pod)


def settle(world):
    for _ in range(150):
        world.tick()
        is_quiet = not any(isinstance(action, Write) for action in world.round())
        ready = [condition(world.objects[ref], "Ready") for ref in (NAMENODE, DATANODE)]
        if is_quiet and all(e["reason"] == "Ready" or "paused" in e["message"] for e in ready):
            return
    pytest.fail(f"it never settled: {[each['message'] for each in ready]}")


@pytest.mark.parametrize("seed", range(16))
def test_no_history_costs_a_block_or_waits_for_ever(seed):
    world, is_disk = Simulation(seed), bool(seed % 2)
    for name in ("n0", "n1", "n2"):
        world.create(node(name))
    set_token(world)
    world.create(namenode(storage={}, tokenSecretRef={"name": "own"}))
    world.create(datanode(medium="Disk" if is_disk else "Memory"))
    settle(world)
    world.store(20 * MIB)

    for _ in range(25):
        change_something(world, is_disk)
        for _ in range(world.dice.randrange(5)):
            world.round(may_die=True)
            world.tick(chance=0.6)

    for each in world.all(Kind.Node):
        each["spec"]["unschedulable"] = False
    world.edit(DATANODE, replicas=1)
    settle(world)
    assert world.objects[OWN_TOKEN]["data"].items() <= world.objects[CLIENT_SECRET]["data"].items()

    world.edit(NAMENODE, paused=False)
    settle(world)
    assert [arena.used for arena in world.arenas.values() if arena.online] == [20 * MIB]
    assert len(world.all(Kind.Pod)) == 2, "an extra member or a placeholder is left"
    assert len(world.all(CLAIM)) == 1 + is_disk
    assert {annotation(pod, names.IMAGE) for pod in world.members()} == {world.settings.image}


@pytest.mark.parametrize(
    ("replication", "spec", "stored", "hosts"),
    [
        (None, {}, 20, 2),
        (2, {"replicas": 3}, 20, 2),
        (1, {}, 20, 1),
        (None, {}, 100, 1),  # The other member lacks the room for a drain.
        (None, {"placement": {"strategy": "Pack"}}, 20, 1),
        (None, {"placement": {"nodeSelector": {"kubernetes.io/hostname": "n0"}}}, 20, 1),
    ],
)
def test_datanodes_that_share_one_node_move_apart_when_another_comes(
    replication, spec, stored, hosts
):
    world = Simulation(0)
    world.create(node("n0"))
    world.create(namenode(storage={}, replication=replication))
    world.create(datanode(**{"replicas": 2} | spec))
    settle(world)
    world.store(stored * MIB)

    world.create(node("n1"))
    settle(world)
    arenas = [arena for arena in world.arenas.values() if arena.online]
    assert len({arena.host for arena in arenas}) == hosts
    assert sum(arena.used for arena in arenas) == stored * MIB


class TwoCopiesAskedFor(Simulation):
    """Its files need two members, which the cluster's own `replication` does not show."""

    def tick(self, chance=1):
        # A member that starts takes no blocks until the operator has had a round.
        self.staying = sum(arena.online and not arena.draining for arena in self.arenas.values())
        super().tick(chance)

    def store(self, size):
        return super().store(size) if self.staying >= 2 else size


class DamagedLastCopy(Simulation):
    """No drain ends, though none lacks room."""

    def status(self):
        return super().status()._replace(missing=1)

    def tick(self, chance=1):
        before = {id: arena.used for id, arena in self.arenas.items()}
        super().tick(chance)
        for id, used in before.items():
            self.arenas[id].used = used


@pytest.mark.parametrize("kind", [TwoCopiesAskedFor, DamagedLastCopy])
def test_a_move_apart_that_cannot_finish_is_given_up(kind):
    world = kind(0)
    world.create(node("n0"))
    world.create(namenode(storage={}, replication=None))
    world.create(datanode(replicas=2))
    settle(world)
    for arena in world.arenas.values():
        arena.used = 10 * MIB

    world.create(node("n1"))
    settle(world)
    assert [(arena.host, arena.draining) for arena in world.arenas.values()] == [("n0", False)] * 2
