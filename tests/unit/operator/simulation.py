"""The planner against a model of Kubernetes and of a store, in which each block has one copy.

The model lags as the real things do: pods start and stop later, drains take several steps, and the
operator may die between any two actions. It fails as soon as the operator deletes an only copy.
"""

import copy
import dataclasses
import itertools
import random

from crail.wire.status import MemberStatus, Status
from crail_operator.api import names
from crail_operator.api.names import Kind
from crail_operator.api.objects import Ref, annotation, controller_uid, format_time, is_deleting
from crail_operator.manifests.merge import merge
from crail_operator.plan import actions
from crail_operator.plan.round import plan
from crail_operator.ras.info import PodInfo, node_of
from tests.lab.objects import stored
from tests.unit.operator.views import NOW, SETTINGS, AllAdmitted, observed

NAMENODE = Ref(Kind.NameNode, "default", "demo")
CLAIM = Kind.PersistentVolumeClaim
MIB = 1 << 20


@dataclasses.dataclass
class Arena:
    name: str
    capacity: int
    host: str = ""
    address: str = ""
    used: int = 0
    online: bool = False
    draining: bool = False
    lacking: int = 0

    def entry(self, id):
        state = "live" if self.online else "dead"
        if self.draining and (self.online or not self.used):
            state = "draining" if self.used else "drained"
        figures = self.capacity, self.used, self.lacking
        return MemberStatus(id, self.name, self.host, "", 0, state, *figures, self.address, ())


class Simulation:
    def __init__(self, seed):
        self.dice, self.now, self.settings = random.Random(seed), NOW, SETTINGS
        self.objects, self.numbers = {}, itertools.count(1)
        self.arenas = {}  # By the uid of the claim or pod that holds each.

    # The API server.

    def all(self, *kinds):
        return [each for ref, each in self.objects.items() if ref.kind in kinds]

    def members(self):
        return [pod for pod in self.all(Kind.Pod) if PodInfo.of(pod).member]

    def create(self, manifest):
        made = copy.deepcopy(stored(manifest))
        made["metadata"] |= {"uid": str(next(self.numbers))}
        made["metadata"]["creationTimestamp"] = format_time(self.now)
        assert Ref.to(made) not in self.objects
        self.objects[Ref.to(made)] = made

    def patch(self, target, changes):
        changes = copy.deepcopy(changes)
        if owners := changes.get("metadata", {}).get("ownerReferences"):
            changes["metadata"]["ownerReferences"] = [o for o in owners if "$patch" not in o]
        self.objects[Ref.to(target)] = merge(self.objects[Ref.to(target)], changes)

    def delete(self, target):
        if target["kind"] in ("Pod", CLAIM.name):
            self.patch(target, {"metadata": {"deletionTimestamp": format_time(self.now)}})
        else:
            del self.objects[Ref.to(target)]

    def edit(self, ref, **spec):
        resource = self.objects[ref]
        resource["spec"] = resource["spec"] | spec
        resource["metadata"]["generation"] += 1

    def recreate(self, ref, orphan):
        """Deletes a resource and applies it again."""
        old = self.objects.pop(ref)
        for each in list(self.objects.values()):
            if controller_uid(each) == old["metadata"]["uid"] and orphan:
                del each["metadata"]["ownerReferences"]
            elif controller_uid(each) == old["metadata"]["uid"]:
                assert not self.holds_data(each), f"{Ref.to(each)} went with its resource"
                self.delete(each)
        self.create(ref.kind.manifest({"name": ref.name}, spec=old["spec"]))

    # The operator.

    def round(self, may_die=False):
        """Returns the actions that were carried out."""
        seen = observed(
            self.all(Kind.NameNode, Kind.DataNode),
            self.all(Kind.Node),
            self.all(Kind.Pod),
            claims=self.all(CLAIM),
            supporting=self.objects,
            stores={NAMENODE: self.status()} if self.is_up() else {},
            admissions=AllAdmitted(),
            accept_pending={pod["metadata"]["uid"] for pod in self.members()},
        )
        seen = dataclasses.replace(seen, now=self.now, settings=self.settings)
        batches = [each for each in plan(seen) if Ref.to(each.subject) in seen.resources]
        done = [action for batch in batches for action in batch.actions]
        if may_die and self.dice.random() < 0.3:
            del done[self.dice.randint(0, len(done)) :]
        for action in done:
            self.apply(action)
        return done

    def apply(self, action):
        match action:
            case actions.Create(manifest):
                self.create(manifest)
            case actions.Patch(target, changes):
                self.patch(target, changes)
            case actions.Adopt(target, owner):
                self.patch(target, {"metadata": {"ownerReferences": [owner]}})
            case actions.SetStatus(target, status):
                assert status["conditions"][0]["reason"] not in ("CannotPlan", "InvalidSpec"), (
                    status
                )
                self.objects[Ref.to(target)]["status"] = status
            case actions.SetDraining(_, id, draining):
                self.arenas[id].draining, self.arenas[id].lacking = draining, 0
            case actions.Delete(target, force):
                assert not self.holds_data(target), f"the operator deleted {Ref.to(target)}"
                if force:
                    del self.objects[Ref.to(target)]
                else:
                    self.delete(target)

    def holds_data(self, found):
        if found["kind"] == "Secret" or Ref.to(found) == Ref(CLAIM, "default", "demo-namenode-0"):
            return True
        arena = self.arenas.get(found["metadata"]["uid"])
        # One that is connected and not drained may take a block at any moment.
        return bool(arena and (arena.used or (arena.online and not arena.draining)))

    # The kubelets and the store.

    def is_up(self):
        pod = self.objects.get(Ref(Kind.Pod, "default", "demo-namenode-0"))
        return bool(pod and "status" in pod and not is_deleting(pod))

    def status(self):
        entries = tuple(arena.entry(id) for id, arena in self.arenas.items())
        return Status("c", 1, 0, 0, entries, (), ())

    def tick(self, chance=1):
        """Lets some seconds pass, in which each thing that is due happens with this chance."""
        self.now += 4
        for pod in self.members():
            if self.dice.random() < chance:
                self.run_or_stop(pod)
        for claim in self.all(CLAIM):
            if is_deleting(claim) and Ref.to(claim)._replace(kind=Kind.Pod) not in self.objects:
                del self.objects[Ref.to(claim)]
        for id, arena in list(self.arenas.items()):
            if arena.draining and self.is_up() and self.dice.random() < chance:
                if arena.online:
                    arena.used = arena.lacking = self.store(arena.used)
                elif not arena.used:
                    del self.arenas[id]

    def store(self, size):
        """Returns how much found no room."""
        for arena in self.arenas.values():
            if arena.online and not arena.draining:
                taken = min(size, arena.capacity - arena.used)
                arena.used, size = arena.used + taken, size - taken
        return size

    def run_or_stop(self, pod):
        ref = Ref.to(pod)
        id = self.objects.get(ref._replace(kind=CLAIM), pod)["metadata"]["uid"]
        if is_deleting(pod):
            del self.objects[ref]
            if id in self.arenas:
                self.arenas[id].online = False
            return
        is_namenode = "namenode" in ref.name
        if not is_namenode and not self.is_up():
            return
        address, since = f"10.0.0.{pod['metadata']['uid']}", format_time(self.now)
        container = f"{pod['metadata']['uid']}-{annotation(pod, names.IMAGE)}"
        if "status" in pod and pod["status"]["containerStatuses"][0]["containerID"] == container:
            return
        state = {"running": {"startedAt": since}}
        pod["spec"]["nodeName"] = node_of(pod)
        pod["status"] = {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": since}],
            "containerStatuses": [{"name": "crail", "containerID": container, "state": state}],
        }
        if claim := self.objects.get(ref._replace(kind=CLAIM)):
            claim["status"] = {"phase": "Bound"}
        if not is_namenode:
            options = dict(arg.partition("=")[::2] for arg in pod["spec"]["containers"][0]["args"])
            capacity = int(options["--capacity"].removesuffix("Mi")) * MIB
            arena = self.arenas.setdefault(id, Arena(ref.name, capacity))
            assert arena.capacity == capacity, "an arena was opened with another capacity"
            arena.host, arena.address, arena.online = node_of(pod), f"{address}:9061", True
