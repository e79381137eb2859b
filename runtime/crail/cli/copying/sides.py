"""Which place an argument names. The store and the standard streams are here too."""

import errno
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crail import Client, Stat
from crail.cli import store
from crail.cli.copying.disk import Disk
from crail.cli.copying.place import Entry, Kind, Place, Side, chunks_of
from crail.cli.streams import Descriptor
from crail.integrations.urls import is_url
from crail.wire.errors import path_error
from crail.wire.paths import names_of

_URL = re.compile(r"(?:[^/]*::)?[a-zA-Z][a-zA-Z0-9+.-]*://")


def side_of(argument: str, policy: dict[str, Any]) -> Side:
    if not argument:
        raise ValueError("a path is empty")
    if argument == "-":
        return Side(argument, Streams(), argument)
    if is_url(argument):
        fs, path = store.locate(argument)
        return Side(argument, Store(fs, policy), path)
    if _URL.match(argument):
        from crail.cli.copying.remote import remote_side

        return remote_side(argument)
    return Side(argument, Disk(argument), argument)


@dataclass(frozen=True)
class Store(Place):
    fs: Client
    policy: dict[str, Any] = field(compare=False)

    def look(self, path: str) -> Entry | None:
        (stat,) = self.fs.stat_many([path])
        return None if stat is None else _entry(stat)

    def children(self, path: str) -> Iterable[tuple[str, Entry]]:
        return ((name, _entry(stat)) for name, stat in self.fs.scandir(path))

    def read(self, path: str) -> Iterator[bytes]:
        with self.fs.open(path) as file:
            yield from chunks_of(file)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with self.fs.open(path, "wb", **self.policy) as file:
            for chunk in chunks:
                file.write(chunk)

    def mkdir(self, path: str) -> None:
        self.fs.mkdir(path)

    def check_name(self, path: str) -> None:
        names_of(path)

    def read_many(self, paths: Sequence[str]) -> list[bytes]:
        found = self.fs.get_many(paths)
        if None in found:
            raise path_error(errno.ENOENT, paths[found.index(None)])
        return [data or b"" for data in found]

    def write_many(self, files: Mapping[str, bytes]) -> None:
        self.fs.put_many(files, **self.policy)


class Streams(Place):
    """Standard input as a source, and standard output as a target."""

    def look(self, path: str) -> Entry:
        return Entry(Kind.SPECIAL)

    def read(self, path: str) -> Iterator[bytes]:
        return chunks_of(Descriptor(sys.stdin.fileno(), "r"))

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()


def _entry(stat: Stat) -> Entry:
    return Entry(Kind.DIRECTORY) if stat.is_dir else Entry(Kind.FILE, stat.size)
