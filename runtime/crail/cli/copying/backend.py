"""The interface that `crail cp` uses on the store, the local disk, a pipe or an fsspec URL."""

import io
import posixpath
import secrets
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

CHUNK = 4 << 20


class Kind(Enum):
    FILE = "file"
    DIRECTORY = "directory"
    SPECIAL = "special file"


class Entry(NamedTuple):
    kind: Kind
    size: int | None = None  # None if it cannot be known in advance, as for a pipe.
    identity: Hashable = None  # Equal for two paths to one directory, which reveals a cycle.


class Backend:
    """A kind of storage to copy from or to. Its methods are called from several threads."""

    # How many small files one thread takes at a time.
    batch_size = 256

    def stat(self, path: str) -> Entry | None:
        """Describes a path, following symbolic links. Returns None if it does not exist."""
        raise NotImplementedError

    def scandir(self, path: str) -> Iterable[tuple[str, Entry | None]]:
        """Lists a directory. A symbolic link is not followed, and has None for its entry."""
        raise NotImplementedError

    def read(self, path: str) -> Iterator[bytes]:
        raise NotImplementedError

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Writes the file whole or, if anything raises, not at all."""
        raise NotImplementedError

    def mkdir(self, path: str) -> None:
        raise NotImplementedError

    def check_name(self, path: str) -> None:
        """Raises if this backend does not allow the path, as when it is too long."""

    def read_many(self, paths: Sequence[str]) -> list[bytes]:
        return [b"".join(self.read(path)) for path in paths]

    def write_many(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self.write(path, [data])


class Operand(NamedTuple):
    """One SRC or DST: the `text` that the user typed, and the backend and path that it names."""

    text: str
    backend: Backend
    path: str

    @property
    def name(self) -> str:
        """Its name when it is copied into a directory. As with cp, `dir/.` has none."""
        typed, name = (posixpath.basename(each.rstrip("/")) for each in (self.text, self.path))
        return "" if {typed, name} & {".", ".."} else name


def temporary_name() -> str:
    return f".crail-{secrets.token_hex(6)}"


def read_chunks(file: io.RawIOBase | io.BufferedIOBase) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        yield chunk
