"""Random faults from a seed. CRAIL_TEST_SEEDS=20000 runs many more."""

import itertools
import math
import os
import random

import pytest

from crail.namenode.replication import timing
from crail.namenode.replication.protocol import Failover, Memory
from crail.namenode.replication.standbys import Standbys
from crail.namenode.replication.tail import Tail
from tests.unit.replication.world import ARBITER, Violation, World

SEEDS = int(os.environ.get("CRAIL_TEST_SEEDS", "150"))
SEEDS_AT_ONCE, STEPS = 50, 500


class Faults:
    """Each method is one, and most are undone after a while."""

    def __init__(self, world):
        self._world, self._chance = world, world.chance
        self._undo = []
        self._has_deleted = False

    def kill(self, host):
        host.kill()
        self._restart_later(host)

    def terminate(self, host):
        if host.process and not host.process.is_paused:
            host.process.terminate()

    def wipe(self, host):
        host.wipe()
        self._restart_later(host)

    def power_cut(self, host):
        host.cut_power()
        self._restart_later(host)

    def power_cut_of_all(self, _):
        for host in self._world.hosts.values():
            self.power_cut(host)

    def pause(self, host):
        if process := host.process:
            process.is_paused = True
            self._later(lambda: setattr(process, "is_paused", False))

    def cut_one_way(self, host):
        other = self._chance.choice([*self._world.hosts, ARBITER])
        self._cut({self._chance.choice([(host.name, other), (other, host.name)])})

    def isolate(self, host):
        others = [*self._world.hosts, ARBITER]
        self._cut({pair for other in others for pair in [(host.name, other), (other, host.name)]})

    def lose_replies(self, host):
        self._cut({(ARBITER, host.name)})

    def delay_swaps(self, _):
        self._world.swaps_are_late = True
        self._later(lambda: setattr(self._world, "swaps_are_late", False))

    def land_late_swap(self, _):
        world = self._world
        if world.late_swaps and world.land(self._chance.choice(world.late_swaps)):
            for host in world.hosts.values():
                # The worst moment for a restart is just after a swap that its sender has missed.
                if host.memory.id == world.record.leader and self._chance.random() < 0.5:
                    host.kill()
                    host.start()

    def delete_record(self, _):
        """Once, and most likely while two members believe that they lead."""
        leaders = sum(process.failover.is_leader for process in self._world.processes)
        if not self._has_deleted and (leaders > 1 or self._chance.random() < 0.2):
            self._has_deleted = True
            self._world.replace_record(None)

    def undo(self, until):
        due = [action for at, action in self._undo if at <= until]
        self._undo = [(at, action) for at, action in self._undo if at > until]
        for action in due:
            action()

    def _cut(self, pairs):
        self._world.cuts |= pairs
        self._later(lambda: self._world.cuts.difference_update(pairs))

    def _restart_later(self, host):
        self._later(lambda: host.process or host.start())

    def _later(self, action):
        self._undo.append((self._world.time + self._chance.choice([0, 0.5, 2, 3.5, 5, 8]), action))


KINDS = [name for name in vars(Faults) if not name.startswith("_") and name != "undo"]


def is_healthy(world):
    ids = {host.memory.id for host in world.hosts.values()}
    serves = any(process.serves for process in world.processes)
    return serves and world.record is not None and set(world.record.in_sync) == ids


def recovers(world):
    for _ in range(300):
        for host in world.hosts.values():
            host.process or host.start()
        world.step(writes=True)
        if is_healthy(world):
            return True
    return False


def may_wait(world, first_ids):
    """Whether the cluster may need an admin: only if something that it relies on is gone."""
    memories = [host.memory for host in world.hosts.values()]
    ids = {memory.id for memory in memories}
    if world.record is not None and world.record.leader:
        return ids.isdisjoint(world.record.in_sync)
    # The record is gone, and so is a journal, or the last takeover's winner never heard of it.
    epoch = world.record and world.record.epoch
    knows = any(m.record and (m.record.leader, m.record.epoch) == (m.id, epoch) for m in memories)
    return ids != first_ids or not knows


def simulate(seed):
    chance = random.Random(seed)
    world = World("abc"[: chance.choice([1, 2, 2, 2, 3, 3])], chance.random() < 0.7, chance)
    assert recovers(world)
    faults, hosts = Faults(world), list(world.hosts.values())
    first_ids = {host.memory.id for host in hosts}
    # A few kinds at a time meet in more ways than all would together.
    kinds, rate = chance.sample(KINDS, chance.randint(2, 6)), chance.choice([0.03, 0.1, 0.2])
    if "delay_swaps" in kinds:
        kinds.append("land_late_swap")
    for _ in range(STEPS):
        if chance.random() < rate:
            getattr(faults, chance.choice(kinds))(chance.choice(hosts))
        faults.undo(world.time)
        for host in hosts:
            if "terminate" in kinds and not host.process and chance.random() < 0.05:
                host.start()
        world.step(writes=True)
    faults.undo(math.inf)
    if recovers(world):
        return
    assert may_wait(world, first_ids), seed
    leaders = [process.host for process in world.processes if process.failover.is_leader]
    if survivors := leaders or [host for host in hosts if host.log]:
        world.give_up_all_but(survivors[0].log)
        survivors[0].process.failover.accepts_loss = True
        assert recovers(world), seed


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_AT_ONCE))
def test_nothing_acknowledged_is_lost_no_read_goes_back_and_the_cluster_recovers(first):
    for seed in range(first, first + SEEDS_AT_ONCE):
        try:
            simulate(seed)
        except Violation as violation:
            pytest.fail(f"seed {seed}: {violation}")


def then(kind, name, afterwards):
    """A method that does as it did, and then something more."""
    original = getattr(kind, name)

    def method(self, *arguments):
        result = original(self, *arguments)
        afterwards(self, *arguments)
        return result

    return kind, name, method


def wait_for_nobody(standbys):
    standbys.held = standbys.synced = math.inf


def trust_a_reread(failover, *_):
    if failover.is_leader and failover.found == failover.record:
        failover._proposals.clear()
        failover.standbys.settled(set(failover.record.in_sync) - {failover.me.id})


def time_from_answer(standbys, standby, held, synced, written, now):
    standby.promised_until = now + timing.TRUSTED_PROMISE
    standbys._update()


def keep_no_promise(failover, *_):
    failover._promised_until = -math.inf


def match_by_index(tail, position):
    later = [payload for _, index, payload in tail._entries if index > position.last_index]
    is_known = tail._entries and tail._start[1] <= position.last_index <= tail._entries[-1][1]
    return later if is_known else None


# Each removal, with a seed that shows it. Others are tried if that one no longer does.
REMOVALS = {
    "wait for every member in sync": (0, then(Standbys, "_update", wait_for_nobody)),
    "take over only if in sync": (2, (Failover, "is_in_sync", True)),
    "shrink, and then stop waiting": (12, (Standbys, "proposed", Standbys.settled)),
    "start waiting, and then grow": (
        0,
        (Standbys, "_is_awaited", lambda self, standby: standby.member.id in self.successors),
    ),
    "a swap that timed out may land": (646, then(Failover, "observe", trust_a_reread)),
    "follow no earlier epoch": (627, (Failover, "_follows", lambda self, epoch: True)),
    "a lost journal makes a new member": (2, (Memory, "with_journal", lambda self, *_: self)),
    "so does a lost tail": (0, (Memory, "after_losing_unsynced", lambda self, _: self)),
    "serve only under promises": (
        12,
        then(Standbys, "_update", lambda self: setattr(self, "promised_until", math.inf)),
    ),
    "time a promise from the send": (41, then(Standbys, "confirm", time_from_answer)),
    "wait out one's promise": (145, then(Failover, "heard", keep_no_promise)),
    "wait it out after a restart too": (1258, then(Failover, "__init__", keep_no_promise)),
    "compare histories by epoch": (4, (Tail, "after", match_by_index)),
    "all sign for a lost record": (645, (Failover, "_all_have_signed", lambda self: True)),
}


@pytest.mark.parametrize("rule", REMOVALS)
def test_the_simulation_catches_the_removal_of_a_rule(rule, monkeypatch):
    known, removal = REMOVALS[rule]
    monkeypatch.setattr(*removal)
    for seed in itertools.chain([known], range(2000)):
        try:
            simulate(seed)
        except Violation:
            return
        except AssertionError:
            pass  # A failure to recover is not what the rule is for.
    pytest.fail("no seed shows it")
