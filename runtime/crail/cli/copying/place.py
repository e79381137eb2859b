"""What a copy needs of the store, the local disk, a pipe or another file system."""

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
    """`size` is None where it is not known. `identity` tells a directory that is met again."""

    kind: Kind
    size: int | None = None
    identity: Hashable = None


class Place:
    """Its methods are called from several threads."""

    # How many small files one thread takes at a time.
    batch_size = 256

    def look(self, path: str) -> Entry | None:
        """What is there, through any link."""
        raise NotImplementedError

    def children(self, path: str) -> Iterable[tuple[str, Entry | None]]:
        """A directory's entries. None stands for a symbolic link."""
        raise NotImplementedError

    def read(self, path: str) -> Iterator[bytes]:
        raise NotImplementedError

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Writes the file whole or, if anything raises, not at all."""
        raise NotImplementedError

    def mkdir(self, path: str) -> None:
        raise NotImplementedError

    def check_name(self, path: str) -> None:
        """Raises if nothing can be made under this name."""

    def read_many(self, paths: Sequence[str]) -> list[bytes]:
        return [b"".join(self.read(path)) for path in paths]

    def write_many(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self.write(path, [data])


class Side(NamedTuple):
    """An argument of the command, as it was `typed` and as it is understood."""

    typed: str
    place: Place
    path: str

    @property
    def name(self) -> str:
        """What it is called inside a directory. As for cp, `dir/.` has no name of its own."""
        typed, name = (posixpath.basename(text.rstrip("/")) for text in (self.typed, self.path))
        return "" if {typed, name} & {".", ".."} else name


def draft_name() -> str:
    return f".crail-{secrets.token_hex(6)}"


def chunks_of(file: io.RawIOBase | io.BufferedIOBase) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        yield chunk
