"""DataNodes joining, falling silent, draining and leaving."""

import errno

from crail.namenode.state import changes as c
from crail.namenode.state.core import State
from crail.namenode.state.member import Member
from crail.wire.cluster import Registration

# How long a member must be silent for each of these, in multiples of --dead-time.
_OFFLINE, _LOST, _FORGOTTEN = 0.5, 6, 30


class Membership:
    def __init__(self, state: State) -> None:
        self._state = state
        self._sessions: dict[int, Member] = {}
        self._by_id = {member.registration.id: member for member in state.pool.members.values()}

    def join(self, registration: Registration, rebooted: bool) -> Member:
        """Starts a session. The member comes online with its first heartbeat."""
        state = self._state
        member = self._by_id.get(registration.id)
        if member is None:
            number = max(state.pool.members, default=0) + 1
            was_drained = registration.id in state.pool.drained_ids
            state.record(c.MemberRegistered(number, registration))
            if was_drained:
                state.record(c.DrainSet(number, True))
            member = self._by_id[registration.id] = state.pool.members[number]
            state.pool.open_free_list(member)
        elif member.registration.capacity != registration.capacity:
            raise ValueError(f"member {registration.id} has joined with another capacity before")
        elif member.registration != registration:
            state.record(c.MemberRegistered(member.number, registration))
        self.end_session(member)
        if rebooted:
            self._lapse_writers_of(member)
        member.begin_session(state.new_id())
        self._sessions[member.session] = member
        state.pool.update_placement()
        return self.heard(member.session)

    def heard(self, session: int) -> Member:
        member = self._sessions.get(session)
        if member is None:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the NameNode ended this session")
        member.heard_at = self._state.clock.uptime
        return member

    def heartbeat(self, session: int, sequence: int) -> Member:
        """Heartbeats are numbered. A repeat means that a reply was lost, so the session ends."""
        member = self.heard(session)
        if sequence != member.sequence:
            self.end_session(member)
        self.heard(session).sequence += 1
        member.confirm_reclaims()
        if not member.online:
            member.online = member.was_online = True
            self._state.pool.update_placement()
        return member

    def end_session(self, member: Member) -> None:
        """Fences are sent again in the next session. Jobs are dropped by both sides."""
        self._sessions.pop(member.session, None)
        member.session = member.reclaims_sent = 0
        index = self._state.clock.index
        for generation in list(member.tasks):
            if (task := member.end_task(generation, index)) and task.target:
                member.retire(task.target.runs, index)
        member.unsent_jobs.clear()
        member.audit = member.stopping_since = None
        if member.online:
            member.online = False
            self._state.pool.update_placement()

    def notice_silence(self) -> None:
        state, has_changed = self._state, False
        for member in list(state.pool.members.values()):
            silence = (state.clock.uptime - member.heard_at) / state.settings.dead_seconds
            if member.session and silence > _OFFLINE:
                self.end_session(member)
            has_changed |= member.dead != (silence > 1)
            member.dead, member.lost = silence > 1, silence > _LOST
            idle = not member.used_pages and not state.names.is_sweeping
            if idle and silence > (1 if member.draining else _FORGOTTEN):
                state.record(c.MemberForgotten(member.number))
                del self._by_id[member.registration.id]
                has_changed = True
        if has_changed:
            state.pool.update_placement()

    def find(self, id: str) -> Member:
        member = self._by_id.get(id)
        if member is None:
            raise FileNotFoundError(
                errno.ENOENT, f"no DataNode has the id {id!r}; `crail status` lists them"
            )
        return member

    def set_draining(self, id: str, draining: bool) -> None:
        member = self.find(id)
        if member.draining != draining:
            self._state.record(c.DrainSet(member.number, draining))
            member.lacking = 0
            self._state.pool.update_placement()

    def _lapse_writers_of(self, member: Member) -> None:
        """A reboot may have lost unpublished blocks, and they have no checksums to verify yet."""
        drafts = self._state.names.drafts.values()
        staging = {draft.lease for draft in drafts if member.number in draft.members}
        for lease, held in list(self._state.pool.leases.items()):
            if member.number in held.pages or lease in staging:
                self._state.record(c.LeaseLapsed(lease))
