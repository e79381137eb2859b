"""NameNodes, their disks, the network and the arbiter, simulated around the real protocol.

Time passes in steps. After each, `World.check` holds every member against what clients were shown.
With a source of chance, messages and the arbiter's requests are delayed and clocks drift.
"""

import itertools
from collections import deque

from crail.namenode.replication import timing
from crail.namenode.replication.protocol import Failover, Log, Memory, Role
from crail.namenode.replication.tail import Position, Tail
from crail.wire.leadership import NameNode

STEP = 0.1
ARBITER = "arbiter"
_REQUEST_SECONDS = 1.0
_TAIL_BYTES = 4000


class Violation(AssertionError):
    pass


class Link:
    """A standby's connection. A message of None says that the other end has closed it."""

    def __init__(self, standby, leader, epoch):
        self.standby, self.leader, self.epoch = standby, leader, epoch
        self.up, self.down = deque(), deque()
        self.asked_at = standby.now
        # The leader's side of it.
        self.peer = self.snapshot = None
        self.queue, self.is_held, self.is_invited = [], False, False


class Process:
    """One run of a NameNode. It carries out the protocol's decisions, as a real one does."""

    def __init__(self, host, memory, may_found):
        self.host, self.world, self.name = host, host.world, host.name
        me = NameNode(memory.id, host.name, host.name)
        self.failover = Failover(me, memory, may_found, self.now)
        self.is_paused = False
        self.link, self.feeds, self.request = None, [], None
        self.read_at, self.exit_at = -1e9, None
        self._load()

    @property
    def now(self):
        return self.world.time * self.host.clock_rate + self.host.clock_offset

    @property
    def serves(self):
        failover = self.failover
        return failover.role is Role.LEADER and self.now < failover.standbys.promised_until

    @property
    def committed(self):
        standbys, host = self.failover.standbys, self.host
        if self.world.sync_always:
            return min(standbys.synced, host.synced)
        return min(standbys.held, len(host.log))

    def write(self):
        entry = self.failover.record.epoch, b"%d" % next(self.world.numbers)
        self._append(entry)
        for link in self.feeds:
            link.queue.append(entry[1])
        return entry

    def terminate(self):
        is_leader = self.failover.role is Role.LEADER
        successor = self.failover.resign() if is_leader else None
        self.exit_at = self.now + (5 if successor else 0)
        for link in self.feeds:
            link.is_invited = link.peer is not None and link.peer.member.id == successor

    def step(self):
        failover = self.failover
        if self.exit_at is not None and (self.now >= self.exit_at or not failover.is_leader):
            self.host.synced = len(self.host.log)
            self.host.kill()
            return
        self._use_arbiter()
        if failover.log is None:
            self._load()
        if failover.begin_leading(self.now):
            self.write()
            self.host.synced = len(self.host.log)
            failover.loaded(self._log(), self.now)
            self.host.memory = failover.memory
        for link in list(self.feeds):
            if link in self.feeds:
                self._lead(link)
        self._follow()

    def hang_up(self):
        self._leave_leader()
        for link in list(self.feeds):
            self._drop(link)

    def _log(self):
        return Log("cluster", self.host.position.epoch, not self.host.log)

    def _load(self):
        self.hang_up()
        self.tail = Tail(self.host.position, _TAIL_BYTES)
        self.failover.loaded(self._log(), self.now)

    def _append(self, entry):
        self.host.log.append(entry)
        self.tail.append(entry[0], len(self.host.log), entry[1])
        self.world.epochs[entry[1]] = entry[0]

    def _use_arbiter(self):
        failover, world = self.failover, self.world
        if self.request is None:
            is_calm = failover.role is Role.LEADER or failover.is_following
            if self.now - self.read_at >= (1 if is_calm else 0.2):
                self.read_at, self.request = self.now, [self.now, None, None]
            elif swap := failover.propose(self.now, 1000 + world.time * 100):
                self.host.memory, self.request = failover.memory, [self.now, swap, None]
            else:
                return
        began, swap, answer = self.request
        if answer is None and world.delivers(self.name, ARBITER):
            answer = self.request[2] = world.ask_arbiter(swap)
        if answer and world.delivers(ARBITER, self.name):
            self.request = None
            if answer == "failed":
                self.read_at = -1e9
            else:
                failover.observe(*answer, self.now)
                self.host.memory = failover.memory
        elif self.now - began > _REQUEST_SECONDS:
            self.abandon_request()

    def abandon_request(self):
        if self.request and self.request[1] and self.request[2] is None:
            self.world.late_swaps.append(self.request[1])
        self.request, self.read_at = None, -1e9

    def _lead(self, link):
        failover, log = self.failover, self.host.log
        standbys = failover.standbys
        if link.up and self.world.delivers(link.standby.name, self.name):
            match link.up.popleft():
                case ("follow", member, position) if self._leads_in(link.epoch):
                    self._attach(link, member, position)
                case ("fetch", held, synced):
                    standbys.confirm(link.peer, held, synced, len(log), self.now)
                    link.is_held = True
                case _:
                    self._drop(link)
                    return
        if link.peer in standbys.silent(self.now):
            self._drop(link)
            return
        is_due = link.is_held and self.now - link.peer.sent_at >= timing.HEARTBEAT
        if is_due or (link.is_held and (link.queue or link.is_invited)):
            standbys.sent(link.peer, len(log), self.now)
            link.down.append((link.snapshot, link.queue, link.is_invited, failover.record.serial))
            link.snapshot, link.queue, link.is_held, link.is_invited = None, [], False, False

    def _leads_in(self, epoch):
        return self.failover.role is Role.LEADER and self.failover.record.epoch == epoch

    def _attach(self, link, member, position):
        for other in list(self.feeds):
            if other.peer and other.peer.member.id == member.id:
                self._drop(other)
        missed = self.tail.after(position)
        link.snapshot, link.queue = (list(self.host.log), []) if missed is None else (None, missed)
        link.peer = self.failover.standbys.attach(member, self.now)
        held = 0 if missed is None else position.last_index
        self.failover.standbys.confirm(link.peer, held, held, len(self.host.log), self.now)
        link.is_held = True

    def _drop(self, link):
        self.feeds.remove(link)
        link.down.append(None)
        if link.peer:
            self.failover.standbys.detach(link.peer)

    def _follow(self):
        failover, host, link = self.failover, self.host, self.link
        if link is None:
            self._connect()
        elif link.down and self.world.delivers(link.leader, self.name):
            if (message := link.down.popleft()) is None or not failover.heard(link.epoch, self.now):
                self._leave_leader(is_refused=True)
                return
            snapshot, payloads, is_invited, serial = message
            if snapshot is not None:
                host.log, host.synced = snapshot, len(snapshot)
                self.tail = Tail(host.position, _TAIL_BYTES)
                failover.loaded(self._log(), self.now)
                host.memory = failover.memory
            for payload in payloads:
                self._append((self.world.epochs[payload], payload))
            if is_invited:
                failover.invited(link.epoch)
            if serial != failover.record.serial:
                self.read_at = min(self.read_at, self.now - 0.9)
            if self.world.sync_always:
                host.synced = len(host.log)
            link.asked_at = self.now
            link.up.append(("fetch", len(host.log), host.synced))
        elif self.now - link.asked_at > timing.LEADER_SILENCE:
            self._leave_leader()
        elif link.epoch != failover.record.epoch and self.world.happens(0.05):
            # Only the protocol's own check is relied on to refuse an old leader at once.
            self._leave_leader()

    def _connect(self):
        failover, world = self.failover, self.world
        leader = failover.leader_to_follow
        if not leader or not world.delivers(self.name, leader.name):
            return
        if not world.delivers(leader.name, self.name):
            return
        process, epoch = world.hosts[leader.name].process, failover.record.epoch
        if process is None:
            failover.lost_leader(epoch, is_refused=True)
        else:
            self.host.synced = len(self.host.log)
            self.link = Link(self, leader.name, epoch)
            self.link.up.append(("follow", failover.me, self.host.position))
            process.feeds.append(self.link)

    def _leave_leader(self, is_refused=False):
        link, self.link = self.link, None
        if link:
            link.up.append(None)
            self.failover.lost_leader(link.epoch, is_refused)


class Host:
    """A NameNode's volume and clock, and its process while it has one."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.log, self.synced = [], 0
        self.memory, self.process = Memory(self.new_id()), None
        self.clock_rate = world.chance.uniform(0.96, 1.04) if world.chance else 1
        self.clock_offset = world.chance.uniform(0, 1000) if world.chance else 0

    @property
    def position(self):
        return Position(self.log[-1][0] if self.log else 0, len(self.log))

    def new_id(self):
        return f"{self.name}{next(self.world.numbers)}"

    def start(self):
        self.synced = len(self.log)
        self.memory = self.memory.with_journal(not self.log, self.new_id())
        self.process = Process(
            self, self.memory, may_found=self.name == "a" and not self.world.time
        )

    def kill(self, says_so=True):
        process, self.process = self.process, None
        if process:
            process.abandon_request()
            if says_so:
                process.hang_up()

    def wipe(self):
        self.kill()
        self.log, self.synced = [], 0
        self.memory = self.memory.with_journal(True, self.new_id())

    def cut_power(self):
        self.kill(says_so=False)
        del self.log[self.synced :]
        if not self.world.sync_always:
            if self.memory.was_alone:
                self.world.give_up_all_but(self.log)
            self.memory = self.memory.after_losing_unsynced(self.new_id())


class World:
    def __init__(self, names, sync_always=True, chance=None):
        self.sync_always, self.chance = sync_always, chance
        self.time, self.numbers, self.epochs = 0.0, itertools.count(1), {}
        self.hosts = {name: Host(self, name) for name in names}
        # Each is a sender and a receiver. What is sent meanwhile arrives when the cut is healed.
        self.cuts = set()
        self.record, self.version = None, ""
        # A record from a backup may be wrong, until a member has noticed and replaced it.
        self.is_restored = False
        # Swaps whose senders have given up, and which may land yet.
        self.late_swaps, self.swaps_are_late = [], False
        # The history that clients have been shown.
        self.shown = []

    @property
    def processes(self):
        return [host.process for host in self.hosts.values() if host.process]

    def happens(self, odds):
        return self.chance is None or self.chance.random() < odds

    def delivers(self, sender, receiver):
        return (sender, receiver) not in self.cuts and self.happens(0.85)

    def ask_arbiter(self, swap):
        if swap and self.swaps_are_late:
            self.late_swaps.append(swap)
            return "failed"
        if swap and not self.land(swap):
            return "failed"
        return self.version, self.record

    def land(self, swap):
        if is_current := swap.version == self.version:
            self.replace_record(swap.record)
        return is_current

    def replace_record(self, record):
        self.record, self.version = record, str(next(self.numbers)) if record else ""
        self.late_swaps, self.is_restored = [], False

    def give_up_all_but(self, log):
        pairs = zip(self.shown, log, strict=False)
        self.shown = [entry for entry, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)]

    def step(self, writes=False):
        self.time += STEP
        for process in self.processes:
            if process.is_paused:
                continue
            if self.happens(0.7 if self.sync_always else 0.3):
                process.host.synced = len(process.host.log)
            process.step()
            if process.host.process and process.serves and writes and self.happens(0.5):
                process.write()
            self.check()

    def check(self):
        for process in self.processes:
            log = process.host.log
            if process.serves and log[: len(self.shown)] != self.shown:
                raise Violation(f"{process.name} serves a state older than one that was shown")
            if process.failover.role is Role.LEADER:
                committed = log[: int(process.committed)]
                if committed[: len(self.shown)] != self.shown[: len(committed)]:
                    raise Violation(f"{process.name} acknowledges a change of another history")
                self.shown = max(self.shown, committed, key=len)
        for host in self.hosts.values():
            if self.record and host.memory.id in self.record.in_sync and not self.is_restored:
                kept = host.log[: host.synced] if self.sync_always else host.log
                if kept[: len(self.shown)] != self.shown:
                    raise Violation(f"{host.name} may take over, but lacks an acknowledged change")
