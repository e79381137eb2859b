"""A local copy of the objects that the rounds read, like the cache of a client-go informer.

kopf's own index is not enough: it never learns of an object that was deleted while a watch was
down, and it lags behind our own writes, so a round would make the same pod twice. This cache lists
each kind periodically and whenever its watch restarts. In between it takes in watch events and the
results of our writes, and compares resource versions so that an older state never replaces a newer.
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


class InformerCache:
    """`watched` has a function for each kind, which picks what to keep of an object.

    Only `on_event` and `peek` may be called from another thread.
    """

    def __init__(self, kube: Kube, watched: Mapping[Kind, Callable[[Manifest], Any]]) -> None:
        self.has_events = threading.Event()
        self._kube = kube
        self._watched = watched
        self._entries: dict[Kind, dict[Ref, _Entry]] = {kind: {} for kind in watched}
        self._listed_at = dict.fromkeys(watched, 0)  # The resource version of the last list.
        self._deleted: dict[Kind, set[str]] = {kind: set() for kind in watched}
        self._unwatched: dict[Ref, tuple[float, Manifest | None]] = {}
        self._lock = threading.Lock()
        self._inbox: dict[str, tuple[Manifest, bool]] = {}
        self._list_due = dict.fromkeys(watched, 0.0)

    def on_event(self, kind: Kind, event: str | None, manifest: Manifest) -> None:
        with self._lock:
            if event is None:
                # The watch has restarted, and only a list can show what was deleted meanwhile.
                if self._list_due[kind]:
                    self._list_due[kind] = time.monotonic() + 0.5
            else:
                self._inbox[manifest["metadata"]["uid"]] = manifest, event == "DELETED"
        self.has_events.set()

    def invalidate(self) -> None:
        """Makes the next `sync` read everything again."""
        self._unwatched.clear()
        with self._lock:
            self._list_due = dict.fromkeys(self._watched, 0.0)

    def sync(self) -> bool:
        """Runs the lists that are due and applies queued events. Returns True on any change."""
        changed = False
        for kind in self._watched:
            if time.monotonic() >= self._list_due[kind]:
                self._list(kind)
                changed = True
        with self._lock:
            inbox, self._inbox = self._inbox, {}
            for manifest, deleted in inbox.values():
                changed |= self._forget(manifest) if deleted else self.store(manifest)
        return changed

    def peek(self, kind: Kind) -> list[Any]:
        """The objects as the next `sync` will leave them, for a thread that cannot wait for it."""
        with self._lock:
            entries, inbox = list(self._entries[kind].values()), list(self._inbox.values())
            listed_at = self._listed_at[kind]
        by_uid = {entry.uid: entry for entry in entries}
        for manifest, deleted in inbox:
            if manifest["kind"] == kind.name:
                entry = self._entry(manifest)
                old = by_uid.get(entry.uid)
                if deleted:
                    by_uid.pop(entry.uid, None)
                elif entry.version > (old.version if old else listed_at):
                    by_uid[entry.uid] = entry
        return [entry.value for entry in by_uid.values()]

    def all(self, kind: Kind) -> dict[Ref, Any]:
        return {ref: entry.value for ref, entry in self._entries[kind].items()}

    def get_unwatched(
        self, refs: Iterable[Ref], max_age: float = LOOKUP_INTERVAL
    ) -> dict[Ref, Manifest]:
        """Reads objects that we may not watch. A copy is reused for `max_age` seconds."""
        found = {}
        for ref in refs:
            when, manifest = self._unwatched.get(ref, (-math.inf, None))
            if time.monotonic() - when > max_age:
                manifest = self._kube.get(ref)
                self._unwatched[ref] = time.monotonic(), manifest
            if manifest:
                found[ref] = manifest
        return found

    def store(self, manifest: Manifest) -> bool:
        """Keeps an object unless we know a later state. Returns True if that changed our copy."""
        ref, entry = Ref.to(manifest), self._entry(manifest)
        if ref.kind not in self._watched:
            self._unwatched[ref] = time.monotonic(), manifest
            return True
        old = self._entries[ref.kind].get(ref)
        if entry.version <= (old.version if old else self._listed_at[ref.kind]):
            return False
        if entry.uid in self._deleted[ref.kind]:
            return False
        self._entries[ref.kind][ref] = entry
        return old is None or old.value != entry.value

    def refresh(self, ref: Ref) -> bool:
        """Reads one object again. Returns True if our copy was out of date."""
        manifest = self._kube.get(ref)
        if ref.kind not in self._watched:
            _, old_manifest = self._unwatched.get(ref, (0, None))
            self._unwatched[ref] = time.monotonic(), manifest
            return manifest != old_manifest
        if manifest:
            return self.store(manifest)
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
        # Set this before listing, so that a watch which restarts meanwhile causes another list.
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
        self._unwatched = {ref: read for ref, read in self._unwatched.items() if read[0] > recent}

    def _entry(self, manifest: Manifest) -> _Entry:
        metadata, keep = manifest["metadata"], self._watched.get(Kind[manifest["kind"]])
        metadata.pop("managedFields", None)
        return _Entry(int(metadata["resourceVersion"]), metadata["uid"], keep and keep(manifest))
