"""A copy of the objects that the rounds read.

Lists are the truth. Between them the copy follows watch events and our own writes, and the resource
versions keep an older state from replacing a newer one.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref
from crail_operator.kube.client import Kube

RELIST_INTERVAL = 300
LOOKUP_INTERVAL = 10


class _Entry(NamedTuple):
    version: int
    uid: str
    value: Any


class Mirror:
    """`watched` gives, for each kind, what to keep of an object. Only `notice` is thread-safe."""

    def __init__(self, kube: Kube, watched: Mapping[Kind, Callable[[Manifest], Any]]) -> None:
        self.stirred = threading.Event()
        self._kube = kube
        self._watched = watched
        self._entries: dict[Kind, dict[Ref, _Entry]] = {kind: {} for kind in watched}
        self._listed_at = dict.fromkeys(watched, 0)  # A resource version.
        self._deleted: dict[Kind, set[str]] = {kind: set() for kind in watched}
        self._looked_up: dict[Ref, tuple[float, Manifest | None]] = {}
        self._lock = threading.Lock()
        self._inbox: dict[str, tuple[Manifest, bool]] = {}
        self._list_due = dict.fromkeys(watched, 0.0)

    def notice(self, kind: Kind, event: str | None, manifest: Manifest) -> None:
        with self._lock:
            if event is None:
                # The watch has begun anew, and says nothing of what was deleted in the gap.
                if self._list_due[kind]:
                    self._list_due[kind] = time.monotonic() + 0.5
            else:
                self._inbox[manifest["metadata"]["uid"]] = manifest, event == "DELETED"
        self.stirred.set()

    def distrust(self) -> None:
        """Read everything again before the next round."""
        self._looked_up.clear()
        with self._lock:
            self._list_due = dict.fromkeys(self._watched, 0.0)

    def catch_up(self) -> bool:
        """Take in the news. True if anything that we keep has changed."""
        changed = False
        for kind in self._watched:
            if time.monotonic() >= self._list_due[kind]:
                self._list(kind)
                changed = True
        with self._lock:
            inbox, self._inbox = self._inbox, {}
        for manifest, deleted in inbox.values():
            changed |= self._forget(manifest) if deleted else self.remember(manifest)
        return changed

    def all(self, kind: Kind) -> dict[Ref, Any]:
        return {ref: entry.value for ref, entry in self._entries[kind].items()}

    def look_up(self, refs: Iterable[Ref]) -> dict[Ref, Manifest]:
        """Objects of kinds that we have no right to watch, as they were a moment ago."""
        found = {}
        for ref in refs:
            when, manifest = self._looked_up.get(ref, (-math.inf, None))
            if time.monotonic() - when > LOOKUP_INTERVAL:
                manifest = self._kube.get(ref)
                self._looked_up[ref] = time.monotonic(), manifest
            if manifest:
                found[ref] = manifest
        return found

    def remember(self, manifest: Manifest) -> bool:
        ref, entry = Ref.to(manifest), self._entry(manifest)
        if ref.kind not in self._watched:
            self._looked_up[ref] = time.monotonic(), manifest
            return True
        old = self._entries[ref.kind].get(ref)
        if entry.version <= (old.version if old else self._listed_at[ref.kind]):
            return False
        if entry.uid in self._deleted[ref.kind]:
            return False
        self._entries[ref.kind][ref] = entry
        return old is None or old.value != entry.value

    def refresh(self, ref: Ref) -> bool:
        """Read one object again. True if our copy was out of date."""
        manifest = self._kube.get(ref)
        if ref.kind not in self._watched:
            _, old_manifest = self._looked_up.get(ref, (0, None))
            self._looked_up[ref] = time.monotonic(), manifest
            return manifest != old_manifest
        if manifest:
            return self.remember(manifest)
        if old := self._entries[ref.kind].pop(ref, None):
            # Events from before its deletion may still be on their way.
            self._deleted[ref.kind].add(old.uid)
        return old is not None

    def _forget(self, manifest: Manifest) -> bool:
        ref, uid = Ref.to(manifest), manifest["metadata"]["uid"]
        self._deleted[ref.kind].discard(uid)
        old = self._entries[ref.kind].get(ref)
        if old and old.uid == uid:
            del self._entries[ref.kind][ref]
            return True
        return False

    def _list(self, kind: Kind) -> None:
        # Before it is read: a watch that begins anew meanwhile must bring another list.
        with self._lock:
            self._list_due[kind] = time.monotonic() + RELIST_INTERVAL
        entries = {}
        try:
            for version, page in self._kube.pages(kind):
                entries.update({Ref.to(manifest): self._entry(manifest) for manifest in page})
                listed_at = version
        except Exception:
            self._list_due[kind] = 0
            raise
        self._entries[kind], self._listed_at[kind] = entries, listed_at
        self._deleted[kind].clear()
        recent = time.monotonic() - LOOKUP_INTERVAL
        self._looked_up = {ref: seen for ref, seen in self._looked_up.items() if seen[0] > recent}

    def _entry(self, manifest: Manifest) -> _Entry:
        metadata, keep = manifest["metadata"], self._watched.get(Kind[manifest["kind"]])
        metadata.pop("managedFields", None)
        return _Entry(int(metadata["resourceVersion"]), metadata["uid"], keep and keep(manifest))
