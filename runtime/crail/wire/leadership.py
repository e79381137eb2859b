"""The record that says which NameNode leads, as its arbiter keeps it."""

import json
from typing import NamedTuple, Self

_FORMAT = 1


class NameNode(NamedTuple):
    # It belongs to a journal. A NameNode whose journal may have lost something takes a new one.
    id: str
    # It stays the same when the journal is replaced.
    name: str
    address: str


class Record(NamedTuple):
    cluster: str
    # Rises with every change, so a record that was restored from a backup shows as older.
    serial: int
    # Rises whenever a member takes the lead.
    epoch: int
    # Empty while a record that was lost is being made again. `members` then lists who has signed.
    leader: str
    # The ids of those that hold every acknowledged change. The leader is always one of them.
    in_sync: tuple[str, ...]
    members: tuple[NameNode, ...]

    def member(self, id: str) -> NameNode:
        return next(member for member in self.members if member.id == id)

    def to_json(self) -> str:
        members = [member._asdict() for member in self.members]
        return json.dumps({"format": _FORMAT, **self._asdict(), "members": members})

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            fields = json.loads(text)
            version = fields["format"]
            if version == _FORMAT:
                members = tuple(NameNode(*map(m.get, NameNode._fields)) for m in fields["members"])
                numbers = fields["serial"], fields["epoch"]
                in_sync = tuple(fields["in_sync"])
                record = cls(fields["cluster"], *numbers, fields["leader"], in_sync, members)
                if record._is_consistent():
                    return record
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            version = _FORMAT
        if version != _FORMAT:
            raise ValueError(f"it has format {version}; run the newer release that wrote it")
        raise ValueError("it is not a record of NameNodes")

    def _is_consistent(self) -> bool:
        texts = [self.cluster, *(text for member in self.members for text in member)]
        return (
            all(isinstance(text, str) for text in texts)
            and all(isinstance(number, int) for number in (self.serial, self.epoch))
            and (self.leader in self.in_sync or not (self.leader or self.in_sync))
            and set(self.in_sync) <= {member.id for member in self.members}
        )
