"""The protocol as stories. Each line is an event and, after an arrow, what must come of it.

`wait` and `start` tell who serves. `why` gives the start of a member's reason for not doing so.
"""

import pytest

from crail.namenode.replication.reasons import unready_reason
from tests.unit.replication.world import ARBITER, STEP, World


class Story:
    def __init__(self, sync_always):
        self._world = World("abc", sync_always)
        self._hosts, self._files = self._world.hosts, {}

    def start(self, *names):
        for name in names:
            self._hosts[name].start()
        return self.wait("1s")

    def wait(self, seconds):
        for _ in range(round(float(seconds.removesuffix("s")) / STEP)):
            self._world.step()
        if not (leader := self._leader()):
            return "nobody serves"
        record = leader.failover.record
        standbys = " and ".join(record.member(id).name for id in record.in_sync[1:])
        epoch = record.epoch if record.epoch < 1000 else "by the clock"
        return f"{leader.name} leads in epoch {epoch}, {standbys and 'with '}{standbys or 'alone'}"

    def put(self, path):
        self._files[path] = self._leader().write()
        self.wait("0.3s")
        return self.reply(path)

    def reply(self, path):
        return "acknowledged" if self._files[path] in self._world.shown else "held"

    def get(self, path, _, name):
        if not (process := self._hosts[name].process).serves:
            return "refused"
        return "found" if self._files[path] in process.host.log else "missing"

    def why(self, name):
        return unready_reason(self._hosts[name].process.failover, "", "no answer")

    def kill(self, name):
        self._hosts[name].kill()

    def stop(self, name):
        self._hosts[name].process.terminate()

    def wipe(self, name):
        self._hosts[name].wipe()

    def unplug(self, *names):
        for name in names:
            self._hosts[name].cut_power()

    def pause(self, name):
        self._hosts[name].process.is_paused = True

    def resume(self, name):
        self._hosts[name].process.is_paused = False

    def cut(self, sender, _, *receivers):
        self._world.cuts |= {(sender, receiver) for receiver in receivers}

    def heal(self):
        self._world.cuts.clear()

    def arbiter(self, event):
        world = self._world
        match event:
            case "fails":
                world.cuts |= {(name, ARBITER) for name in self._hosts}
            case "stalls":
                world.swaps_are_late = True
            case "catches-up":
                world.swaps_are_late = False
                world.land(world.late_swaps[0])
            case "is-backed-up":
                self._backup = world.record
            case "is-restored":
                world.replace_record(self._backup)
                world.is_restored = True
            case "is-deleted":
                world.replace_record(None)
            case _:
                raise ValueError(event)

    def promote(self, name):
        self._world.give_up_all_but(self._hosts[name].log)
        self._hosts[name].process.failover.accepts_loss = True

    def _leader(self):
        serving = (p for p in self._world.processes if p.serves and not p.is_paused)
        return next(serving, None)


STORIES = {
    "a killed leader is replaced once its standby's promise has run out": """
        start a b           -> a leads in epoch 1, with b
        put /x              -> acknowledged
        kill a
        wait 1s             -> nobody serves
        wait 1s             -> b leads in epoch 2, alone
        get /x from b       -> found
        start a             -> b leads in epoch 2, with a
    """,
    "a leader that is told to stop frees its standby of the promise": """
        start a b
        stop a
        wait 0.4s           -> b leads in epoch 2, alone
    """,
    "the heartbeats during a slow swap do not bind an invited standby again": """
        start a b
        cut b from arbiter
        stop a
        wait 1s             -> nobody serves
        heal
        wait 0.5s           -> b leads in epoch 2, alone
    """,
    "a frozen leader shows nothing when it wakes": """
        start a b
        put /x              -> acknowledged
        pause a
        wait 5s             -> b leads in epoch 2, alone
        put /y              -> acknowledged
        resume a
        get /y from a       -> refused
        wait 1s             -> b leads in epoch 2, with a
    """,
    "a change waits for a frozen standby until the record has dropped it": """
        start a b
        pause b
        put /x              -> held
        wait 3s             -> a leads in epoch 1, alone
        reply /x            -> acknowledged
        kill a
        resume b
        wait 20s            -> nobody serves
        why b               -> it may not lead: it may lack acknowledged changes
        start a             -> a leads in epoch 2, with b
    """,
    "an admin accepts the loss, and the old leader takes on the new history": """
        start a b
        kill b
        put /x              -> acknowledged
        kill a
        start b             -> nobody serves
        promote b
        wait 2s             -> b leads in epoch by the clock, alone
        start a             -> b leads in epoch by the clock, with a
        stop b
        wait 1s
        get /x from a       -> missing
    """,
    "when only the link fails, in either direction, the leader stays": """
        start a b
        cut a to b
        wait 6s             -> a leads in epoch 1, alone
        heal
        wait 1s             -> a leads in epoch 1, with b
        cut b to a
        wait 6s             -> a leads in epoch 1, alone
    """,
    "a leader that is cut off acknowledges nothing, and drops what it had written": """
        start a b
        cut a to b arbiter
        put /x              -> held
        wait 5s             -> b leads in epoch 2, alone
        heal
        wait 2s             -> b leads in epoch 2, with a
        stop b
        wait 1s             -> a leads in epoch 3, alone
        get /x from a       -> missing
    """,
    "a pair needs no arbiter, and a second fault only stops it": """
        start a b
        arbiter fails
        wait 20s            -> a leads in epoch 1, with b
        put /x              -> acknowledged
        kill b
        wait 10s            -> nobody serves
        heal
        wait 2s             -> a leads in epoch 1, alone
    """,
    "a swap that adds a standby may land late, so the leader goes on waiting for it": """
        start a
        arbiter stalls
        start b             -> a leads in epoch 1, alone
        kill b
        put /x              -> held
        arbiter catches-up
        wait 1s             -> a leads in epoch 1, alone
        reply /x            -> acknowledged
    """,
    "a takeover that lands late waits for the promises given since": """
        start a b
        arbiter stalls
        cut a to arbiter
        pause a
        wait 4.5s           -> nobody serves
        resume a
        wait 2s             -> a leads in epoch 1, with b
        put /x              -> acknowledged
        arbiter catches-up
        wait 4s             -> b leads in epoch 2, alone
        get /x from b       -> found
    """,
    "a wiped standby is a new member": """
        start a b
        put /x              -> acknowledged
        pause a
        wipe b
        start b
        wait 20s            -> nobody serves
        resume a
        wait 2s             -> a leads in epoch 1, with b
    """,
    "a wiped leader that comes back at once does not lead": """
        start a b
        put /x              -> acknowledged
        wipe a
        start a
        wait 2s             -> b leads in epoch 2, with a
        get /x from b       -> found
    """,
    "of three, one survives two failovers": """
        start a b c         -> a leads in epoch 1, with b and c
        put /x              -> acknowledged
        kill a
        wait 3s             -> b leads in epoch 2, with c
        kill b
        wait 3s             -> c leads in epoch 3, alone
        get /x from c       -> found
    """,
    "after a power cut of all, any that was in sync goes on": """
        start a b
        put /x              -> acknowledged
        unplug a b
        start a
        wait 2s             -> a leads in epoch 2, alone
        get /x from a       -> found
    """,
    "with --sync interval, a power cut of all needs an admin": """
        start a b
        unplug a b
        start a b
        wait 20s            -> nobody serves
        why a               -> it may not lead
    """,
    "with --sync interval, a leader that was alone comes back as a lone one does": """
        start a
        unplug a
        start a             -> a leads in epoch 2, alone
    """,
    "a deleted record is made again, even after a restart of all": """
        start a b
        arbiter is-deleted
        put /x              -> acknowledged
        wait 3s
        kill a
        wait 2s             -> b leads in epoch 2, alone
        start a             -> b leads in epoch 2, with a
        unplug a b
        arbiter is-deleted
        start b
        wait 20s            -> nobody serves
        why b               -> it may not lead: the arbiter's record was deleted or replaced
        start a             -> b leads in epoch 3, with a
    """,
    "a deposed leader cannot use a deleted record to lead again": """
        start a b
        pause a
        wait 5s             -> b leads in epoch 2, alone
        put /x              -> acknowledged
        kill b
        arbiter is-deleted
        resume a
        wait 20s            -> nobody serves
        start b             -> b leads in epoch 3, alone
        get /x from b       -> found
    """,
    "a restored record is replaced before a member that fell behind can use it": """
        start a b
        arbiter is-backed-up
        kill b
        put /x              -> acknowledged
        arbiter is-restored
        wait 2s
        kill a
        start b
        wait 20s            -> nobody serves
    """,
}


@pytest.mark.parametrize("title", STORIES)
def test_story(title):
    story = Story(sync_always="--sync interval" not in title)
    for line in STORIES[title].strip().splitlines():
        event, _, expected = (part.strip() for part in line.partition("->"))
        name, *arguments = event.split()
        outcome = getattr(story, name)(*arguments)
        if expected:
            assert outcome.startswith(expected) if name == "why" else outcome == expected, (
                f"{event} -> {outcome}"
            )
