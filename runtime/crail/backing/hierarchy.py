"""What the buckets that are trees of directories share: their listing, and their uploads' names."""

import itertools
import re
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from crail.backing.bucket import PAGE, Bucket, Listed

_UPLOAD = re.compile(r"\.crail-upload-[0-9a-f]{16}")


def new_upload() -> str:
    """The name under which a file is written, beside its key, until it is whole."""
    return f".crail-upload-{secrets.token_hex(8)}"


def is_upload(name: str) -> bool:
    return _UPLOAD.fullmatch(name) is not None


class HierarchicalBucket(Bucket):
    @abstractmethod
    def _scan(self, directory: str) -> Iterable[tuple[str, Listed | None]]:
        """Returns the names in a directory, each with its details if those come for free.

        A directory's name ends with a slash, as does `directory` unless it is the top one.
        """

    def pages(self, prefix: str = "", after: str = "") -> Iterator[list[Listed]]:
        objects = self._walk("", prefix, after)
        while page := list(itertools.islice(objects, PAGE)):
            yield page

    def _walk(self, directory: str, prefix: str, after: str) -> Iterator[Listed]:
        # With the slash in a directory's name, this is the order of the whole keys.
        for name, details in sorted(self._scan(directory), key=lambda entry: entry[0]):
            key = directory + name
            if name.endswith("/"):
                is_wanted = key.startswith(prefix) or prefix.startswith(key)
                if is_wanted and (key > after or after.startswith(key)):
                    yield from self._walk(key, prefix, after)
            elif key.startswith(prefix) and key > after and not is_upload(name):
                found = details or self.head(key)
                if found:
                    yield found
