"""Chooses the ids of new objects, so that writers who make the same object agree on its id."""

import secrets
from collections import Counter

from crail.hdf5.iod.pending import PendingVersion
from crail.hdf5.iod.records import Kind, derive_id


class NewIds:
    """The ids of one transaction. The peers of a shared one are given the same `salt`."""

    def __init__(self, salt: bytes | None = None) -> None:
        self._salt = salt or secrets.token_bytes(8)
        self._collisions = Counter[bytes]()

    def for_name(self, pending: PendingVersion, parent: bytes, name: bytes, kind: Kind) -> bytes:
        # A group's id has no salt. Independent writers may each create it on the way to different
        # names, and must then agree on its id.
        return self._unused(pending, parent, name, b"" if kind == "group" else self._salt)

    def anonymous(self, pending: PendingVersion, parent: bytes, known_as: bytes | None) -> bytes:
        """It is random, unless peers pass the same `known_as` so that their objects merge."""
        return self._unused(pending, parent, known_as or secrets.token_bytes(16), self._salt)

    def _unused(self, pending: PendingVersion, parent: bytes, label: bytes, salt: bytes) -> bytes:
        first = id = derive_id(parent, label, salt)
        while pending.is_taken(id):
            self._collisions[first] += 1
            id = derive_id(parent, label, b"%s%d" % (salt, self._collisions[first]))
        return id
