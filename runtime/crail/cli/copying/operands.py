"""Chooses the backend for a SRC or DST. The store's and the standard streams' are defined here."""

import errno
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from crail import Client, Stat
from crail.cli import store
from crail.cli.copying.backend import Backend, Entry, Kind, Operand, read_chunks
from crail.cli.copying.disk import DiskBackend
from crail.cli.streams import BlockingFile
from crail.integrations.urls import is_url
from crail.wire.errors import path_error
from crail.wire.paths import names_of

_URL = re.compile(r"(?:[^/]*::)?[a-zA-Z][a-zA-Z0-9+.-]*://")


def parse_operand(argument: str, policy: dict[str, Any]) -> Operand:
    if not argument:
        raise ValueError("a path is empty")
    if argument == "-":
        return Operand(argument, StdioBackend(), argument)
    if is_url(argument):
        fs, path = store.locate(argument)
        return Operand(argument, StoreBackend(fs, policy), path)
    if _URL.match(argument):
        from crail.cli.copying.remote import remote_operand

        return remote_operand(argument)
    return Operand(argument, DiskBackend(argument), argument)


@dataclass(frozen=True)
class StoreBackend(Backend):
    fs: Client
    policy: dict[str, Any] = field(compare=False)

    def stat(self, path: str) -> Entry | None:
        (stat,) = self.fs.stat_many([path])
        return None if stat is None else _entry(stat)

    def scandir(self, path: str) -> Iterable[tuple[str, Entry]]:
        return ((name, _entry(stat)) for name, stat in self.fs.scandir(path))

    def read(self, path: str) -> Iterator[bytes]:
        with self.fs.open(path) as file:
            yield from read_chunks(file)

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


class StdioBackend(Backend):
    """Standard input as a source, and standard output as a target."""

    def stat(self, path: str) -> Entry:
        return Entry(Kind.SPECIAL)

    def read(self, path: str) -> Iterator[bytes]:
        return read_chunks(BlockingFile(sys.stdin.fileno(), "r"))

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()


def _entry(stat: Stat) -> Entry:
    return Entry(Kind.DIRECTORY) if stat.is_dir else Entry(Kind.FILE, stat.size)
