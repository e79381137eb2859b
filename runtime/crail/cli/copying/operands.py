"""Chooses the backend for a SRC or DST. The standard streams' is defined here."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import click

from crail.cli import store
from crail.cli.copying.backend import (
    Backend,
    Entry,
    Kind,
    Operand,
    is_within,
    last_name,
    read_chunks,
)
from crail.cli.copying.disk import DiskBackend
from crail.cli.copying.store import StoreBackend
from crail.cli.streams import BlockingFile
from crail.integrations.urls import is_url
from crail.wire.errors import path_error

_URL = re.compile(r"(?:[^/]*::)?[a-zA-Z][a-zA-Z0-9+.-]*://")
_SCHEME = re.compile(r"(?:^|::)[a-zA-Z][a-zA-Z0-9+.-]*://")
_ARCHIVE = re.compile(r"(tar|zip)(?:://(.*?))?::(.+)", re.DOTALL)
_SHORT_OF_A_SLASH = re.compile(r"s3a?:/(?!/)", re.IGNORECASE)
# A cache gains nothing when each file is read once, and a stale one would hide a change.
_CACHES = re.compile(r"(?:(?:simple|file|block)cache(?:://)?::)+(?=\w+://)")


def check_sides(sources: Iterable[str], target: str, policy: dict[str, Any]) -> None:
    """Raises unless one side is in the store, and the options suit the target."""
    if _ARCHIVE.fullmatch(_with_lower_schemes(target)) and _URL.match(target):
        raise click.UsageError(f"{target} is in an archive, which can only be copied from")
    if not is_url(target):
        if not all(map(is_url, sources)):
            raise click.UsageError("SRC or DST must be in the store, written as crail:///path")
        if any(value is not None for value in policy.values()):
            raise click.UsageError("--tier, --replication and --ttl are for copies into the store")


def parse_operand(argument: str, policy: dict[str, Any] | None = None) -> Operand:
    if not argument:
        raise ValueError("a path is empty")
    if _SHORT_OF_A_SLASH.match(argument):
        raise ValueError("write a bucket as s3://BUCKET/KEY, or put ./ before a local path")
    url = _with_lower_schemes(argument)
    typed = url = url[caches.end() :] if (caches := _CACHES.match(url)) else url
    backend: Backend
    if url == "-":
        backend, path, address = StdioBackend(), url, url
    elif is_url(url):
        fs, path = store.locate(url)
        backend, address = StoreBackend(fs, policy or {}), f"crail://{path}"
    elif not _URL.match(url):
        backend, path, address = DiskBackend(url), url, os.path.abspath(url)
    elif archive := _ARCHIVE.fullmatch(url):
        # This and the next are imported late, because fsspec is slow to load.
        from crail.cli.copying.archives import open_archive

        typed, address = (archive[2] or "").strip("/") or ".", url
        backend, path = open_archive(archive[1], typed, archive[3])
    else:
        from crail.cli.copying.remote import open_remote

        typed, address = url.partition("::")[0], url.rstrip("/")
        # To a bucket, the dot of `dir/.` would be a part of the key.
        backend, path = open_remote(url[:-1] if url.endswith("/.") else url)
    name = "" if {last_name(typed), last_name(path)} & {".", ".."} else last_name(path)
    return Operand(argument, backend, path, name, address)


def check_outside(source: Operand, target: Backend, path: str) -> None:
    """Raises if `path` in the target is the source, or lies inside it."""
    if _in_one_cluster(source.backend, target) and is_within(path, source.path):
        raise path_error(errno.EINVAL, source.text, "it cannot be copied onto or into itself")


def check_apart(source: Operand, target: Backend, path: str) -> None:
    """Also raises if the source, or the archive that holds it, lies inside `path`."""
    check_outside(source, target, path)
    innermost = source.text.rpartition("::")[2]
    holder = parse_operand(innermost) if is_url(innermost) and not is_url(source.text) else source
    if _in_one_cluster(holder.backend, target) and is_within(holder.path, path):
        raise path_error(errno.EINVAL, source.text, f"it lies inside the target, {path}")


def _with_lower_schemes(argument: str) -> str:
    """A scheme has no case, but fsspec knows each in lower case alone."""
    if is_url(argument) or not _URL.match(argument):
        return argument
    return _SCHEME.sub(lambda scheme: scheme[0].lower(), argument)


def _in_one_cluster(one: Backend, other: Backend) -> bool:
    return (
        isinstance(one, StoreBackend)
        and isinstance(other, StoreBackend)
        and one.is_same_cluster(other)
    )


class StdioBackend(Backend):
    """Standard input as a source, and standard output as a target."""

    def stat(self, path: str) -> Entry:
        return Entry(Kind.SPECIAL)

    def read(self, path: str) -> Iterator[bytes]:
        return read_chunks(BlockingFile(sys.stdin.fileno(), "r"))

    def write(self, path: str, chunks: Iterable[bytes], size: int | None = None) -> None:
        sys.stdout.buffer.writelines(chunks)
        sys.stdout.buffer.flush()
