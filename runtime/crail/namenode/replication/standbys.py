"""What a leader knows of its standbys, and so what it may tell clients. It does no I/O.

The leader waits for every member that could take over. Those are the ones that the record lists as
in sync, and also those in any swap that may yet land. So a standby is waited for before the swap
that adds it is sent, and until the swap that drops it is known to have landed.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from crail.namenode.replication import timing
from crail.wire.leadership import NameNode


@dataclass(eq=False, slots=True)
class Standby:
    """One connection of a standby. If it connects again, it starts afresh."""

    member: NameNode
    heard_at: float
    is_connected: bool = True
    # It has the changes up to `held` as safely as its --sync asks, and up to `synced` on its disk.
    held: int = 0
    synced: int = 0
    # When the last message went to it, and how far the leader had written by then.
    sent_at: float = -math.inf
    written_when_sent: float = math.inf
    promised_until: float = -math.inf
    # How far the leader had written when it began to wait for this standby, if it has.
    awaited_from: int | None = None

    @property
    def is_caught_up(self) -> bool:
        """Whether it has all that was acknowledged, and will have all that is from now on."""
        return self.awaited_from is not None and self.synced >= self.awaited_from


class Standbys:
    def __init__(self) -> None:
        self.by_id: dict[str, Standby] = {}
        # The ids that the record lists as in sync, or may come to by a swap that was sent.
        self.successors: set[str] = set()
        # How far every awaited standby has the changes, and until when all of them have promised.
        self.held = self.synced = self.promised_until = math.inf

    def connected(self) -> list[Standby]:
        return [standby for standby in self.by_id.values() if standby.is_connected]

    def attach(self, member: NameNode, now: float) -> Standby:
        if earlier := self.by_id.get(member.id):
            earlier.is_connected = False
        standby = self.by_id[member.id] = Standby(member, now)
        self._update()
        return standby

    def detach(self, standby: Standby) -> None:
        standby.is_connected, standby.awaited_from = False, None
        self._forget_departed()

    def silent(self, now: float) -> list[Standby]:
        return [s for s in self.connected() if now - s.heard_at > self._patience(s)]

    def sent(self, standby: Standby, written: int, now: float) -> None:
        standby.sent_at, standby.written_when_sent = now, written

    def confirm(self, standby: Standby, held: int, synced: int, written: int, now: float) -> None:
        """A standby has answered the last message, and so renewed its promise."""
        standby.held, standby.synced, standby.heard_at = held, synced, now
        # Its promise began when it got the message, which cannot be before that was sent.
        standby.promised_until = standby.sent_at + timing.TRUSTED_PROMISE
        if standby.awaited_from is None and held >= standby.written_when_sent:
            standby.awaited_from = written
        self._update()

    def proposed(self, others: Iterable[str]) -> None:
        """A swap that lists these as in sync is about to be sent."""
        self.successors.update(others)
        self._update()

    def settled(self, others: Iterable[str]) -> None:
        """The record has a new version that lists these, so no earlier swap can land any more."""
        self.successors = set(others)
        self._forget_departed()

    def _patience(self, standby: Standby) -> float:
        return timing.STANDBY_SILENCE if self._is_awaited(standby) else timing.LOADING_SILENCE

    def _is_awaited(self, standby: Standby) -> bool:
        return standby.awaited_from is not None or standby.member.id in self.successors

    def _forget_departed(self) -> None:
        self.by_id = {
            id: s for id, s in self.by_id.items() if s.is_connected or self._is_awaited(s)
        }
        self._update()

    def _update(self) -> None:
        held = synced = promised_until = math.inf
        for standby in self.by_id.values():
            if self._is_awaited(standby):
                held, synced = min(held, standby.held), min(synced, standby.synced)
                promised_until = min(promised_until, standby.promised_until)
        self.held, self.synced, self.promised_until = held, synced, promised_until
