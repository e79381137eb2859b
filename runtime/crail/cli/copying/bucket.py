"""What all object stores share: one flat listing of a prefix stands for the whole tree below it."""

from collections.abc import Iterable

from crail.cli.copying.backend import Backend, Entry, Kind, join, list_keys
from crail.wire.keys import KeyTree


class BucketBackend(Backend):
    """A subclass supplies `is_directory`, `_head` and `_objects`."""

    batch_size = 1
    keeps_empty_directories = False

    def __init__(self) -> None:
        self._listings: dict[str, KeyTree[Entry]] = {}

    def stat(self, path: str) -> Entry | None:
        if self.is_directory(path):
            return Entry(Kind.DIRECTORY)
        return None if path.endswith("/") else self._head(path)

    def hidden_file(self, directory: str) -> Entry | None:
        return None if directory.endswith("/") else self._head(directory)

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        prefix = join(path, "")
        for top, listing in self._listings.items():
            if prefix.startswith(top) and (found := listing.find(prefix[len(top) : -1])):
                return list_keys(found)
        listing = KeyTree[Entry]()
        for key, entry in self._objects(prefix):
            listing.add(key, entry, is_empty=entry.size == 0)
        self._listings[prefix] = listing
        return list_keys(listing)

    def read_marker(self, path: str, marker: str) -> bytes | None:
        listing = self._listings.get(join(path, ""))
        if listing is not None and marker not in listing.files:
            return None
        return super().read_marker(path, marker)

    def _head(self, path: str) -> Entry | None:
        """Describes the object with exactly this key."""
        raise NotImplementedError

    def _objects(self, prefix: str) -> Iterable[tuple[str, Entry]]:
        """Lists every object whose path begins with the prefix, by the rest of its key."""
        raise NotImplementedError
