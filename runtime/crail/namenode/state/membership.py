"""DataNodes joining, falling silent, draining and leaving."""

import errno

from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.wire.records import Enrolment

# Silences, as multiples of the time after which a member's copies are made again.
_OFFLINE, _LOST, _FORGOTTEN = 0.5, 6, 30


class Membership:
    def __init__(self, state: State) -> None:
        self._state = state
        self._sessions: dict[int, Member] = {}
        self._by_id = {member.enrolment.id: member for member in state.members.values()}

    def join(self, enrolment: Enrolment, rebooted: bool) -> Member:
        """Starts a session. The member comes online with its first heartbeat."""
        state = self._state
        member = self._by_id.get(enrolment.id)
        if member is None:
            number = max(state.members, default=0) + 1
            state.commit(c.Enrolled(number, enrolment))
            member = self._by_id[enrolment.id] = state.members[number]
            state.open_space(member)
        elif member.enrolment.capacity != enrolment.capacity:
            raise ValueError(f"member {enrolment.id} has joined with another capacity before")
        elif member.enrolment != enrolment:
            state.commit(c.Enrolled(member.number, enrolment))
        self.end_session(member)
        if rebooted:
            self._lapse_writers_of(member)
        member.session, member.turn = state.new_id(), 0
        self._sessions[member.session] = member
        return self.heard(member.session)

    def heard(self, session: int) -> Member:
        member = self._sessions.get(session)
        if member is None:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the NameNode ended this session")
        member.heard_at = self._state.uptime
        member.gone = member.lost = False
        return member

    def take_turn(self, session: int, turn: int) -> Member:
        """A turn that comes twice means that orders were lost, so the session starts over."""
        member = self.heard(session)
        if turn != member.turn:
            self.end_session(member)
        member.turn += 1
        return self.heard(session)

    def heartbeat(self, session: int, turn: int) -> Member:
        member = self.take_turn(session, turn)
        member.confirm_chores()
        if not member.online:
            member.online = True
            self._state.repool()
        return member

    def end_session(self, member: Member) -> None:
        """Chores go out again in the next session. Jobs end with this one, on both sides."""
        self._sessions.pop(member.session, None)
        member.session = member.chores_sent = 0
        for task in member.tasks.values():
            if task.target:
                member.retire(task.target.runs, self._state.sequence)
        member.tasks.clear()
        member.unsent_jobs.clear()
        if member.online:
            member.online = False
            self._state.repool()

    def notice_silence(self) -> None:
        state = self._state
        for member in list(state.members.values()):
            silence = (state.uptime - member.heard_at) / state.settings.dead_seconds
            if member.session and silence > _OFFLINE:
                self.end_session(member)
            member.gone, member.lost = silence > 1, silence > _LOST
            idle = not member.used_pages and not state.names.trash
            if idle and silence > (1 if member.draining else _FORGOTTEN):
                state.commit(c.Forgotten(member.number))
                del self._by_id[member.enrolment.id]

    def set_draining(self, id: str, draining: bool) -> None:
        member = self._by_id.get(id)
        if member is None:
            raise FileNotFoundError(
                errno.ENOENT, f"no DataNode has the id {id!r}; `crail status` lists them"
            )
        if member.draining != draining:
            self._state.commit(c.DrainSet(member.number, draining))
            member.lacking = 0
            self._state.repool()

    def _lapse_writers_of(self, member: Member) -> None:
        """What was written and not yet published has no checksum here to be verified by."""
        for lease, held in list(self._state.leases.items()):
            copies = (copy for block in held.blocks.values() for copy in block.copies)
            if any(copy.member == member.number for copy in copies):
                self._state.commit(c.LeaseLapsed(lease))
