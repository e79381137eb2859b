"""Where a checkpoint is put together, until one rename puts it in place.

Each save has a directory in `.saving`, beside the checkpoint. PyTorch does not tell a writer that
another rank has failed, so nothing here counts on a last step. The directory is removed by the
rank that fails, or by the next save of that checkpoint, or else by a `ttl`. A rank's files replace
empty ones that were made for it, so a slow rank cannot bring back a directory that was removed.
"""

import errno
import functools
import os
import posixpath
import secrets
import shutil
import threading
import time
from pathlib import PurePosixPath

import xxhash

from crail.client.blocking.client import Client
from crail.integrations.pytorch.layout import METADATA, SHARD_SUFFIX, shard_names
from crail.wire.errors import path_error
from crail.wire.paths import join
from crail.wire.signals import ignoring

_SAVING = ".saving"
# It runs from the last change, and not while a rank is sending its file.
_TTL_SECONDS = 3600
_NAME_ATTR = "crail.save"
_OWN_SUFFIXES = SHARD_SUFFIX, METADATA, f"{METADATA}.tmp"

_committing = threading.Lock()


def begin(fs: Client, path: str, ranks: int) -> str:
    """Makes a save's directory, and returns its name."""
    require_replaceable(fs, path)
    owner = _process_token(os.getpid())
    # Another process's save has most likely been killed, and may hold the room that we need.
    for other in _saves(fs, path):
        if _owner_of(other) != owner:
            with ignoring(FileNotFoundError):
                fs.remove(other, recursive=True)
    name = f"{_digest(path)}-{owner}-{time.monotonic_ns():020}"
    directory = join(_make_place(fs, path), name)
    try:
        fs.put_many({join(directory, it): b"" for rank in range(ranks) for it in shard_names(rank)})
        # Another save may have removed `.saving` while it was empty, and so its `ttl`.
        fs.mkdir(posixpath.dirname(directory), ttl=_TTL_SECONDS)
    except BaseException as error:
        discard(fs, directory, error)
        raise
    return name


def find(fs: Client, path: str, name: str) -> str:
    """The directory of the save `name`.

    A planner that caches its plans gives the name of an earlier save. The save that is meant is
    then the latest of the same coordinator.
    """
    own = [other for other in _saves(fs, path) if _owner_of(other) == _owner_of(name)]
    if not own:
        raise cancelled(path)
    return next((other for other in own if posixpath.basename(other) == name), own[-1])


def copy_other_files(fs: Client, path: str, directory: str) -> None:
    """What the user keeps beside the checkpoint, such as a config.json, must outlast a save."""
    for name, stat in fs.scandir(path) if fs.exists(path) else []:
        if not stat.is_dir and not name.endswith(_OWN_SUFFIXES):
            old, new = join(path, name), join(directory, name)
            with (
                ignoring(FileNotFoundError),
                fs.open(old) as reader,
                fs.open(new, "wb", attrs=fs.attrs(old)) as writer,
            ):
                shutil.copyfileobj(reader, writer, 4 << 20)


def commit(fs: Client, path: str, directory: str) -> None:
    require_replaceable(fs, path)
    name = posixpath.basename(directory)
    fs.set_attrs(directory, {_NAME_ATTR: name.encode()})
    with _committing:
        # Of this process's saves that overlap, the one that began last must stay.
        there = fs.attrs(path).get(_NAME_ATTR, b"").decode() if fs.exists(path) else ""
        if there > name and there.rpartition("-")[0] == name.rpartition("-")[0]:
            fs.remove(directory, recursive=True)
        else:
            fs.rename(directory, path, replace=True)
    with ignoring(OSError):
        fs.remove(posixpath.dirname(directory))


def discard(fs: Client, directory: str, cause: BaseException) -> None:
    # After a time-out or an interrupt, nobody wants to wait for the store.
    if isinstance(cause, Exception) and not isinstance(cause, TimeoutError):
        with ignoring(OSError):
            fs.remove(directory, recursive=True)
        with ignoring(OSError):
            fs.remove(posixpath.dirname(directory))


def cancelled(path: str) -> OSError:
    cause = "the save was given up, because a rank failed or another job began to save here"
    return path_error(errno.ESTALE, path, f"{cause}; any earlier checkpoint is untouched")


def require_replaceable(fs: Client, path: str) -> None:
    """A slip such as /ckpt for /ckpt/latest must not cost a tree."""
    remedy = "a save replaces the whole directory, so give it one of its own, as in /ckpt/latest"
    if path == "/":
        raise ValueError(f"a checkpoint cannot be the root; {remedy}")
    with ignoring(FileNotFoundError):
        is_checkpoint = fs.exists(join(path, METADATA))
        for name, stat in fs.scandir(path):
            if stat.is_dir or not (is_checkpoint or name.endswith((SHARD_SUFFIX, ".metadata.tmp"))):
                cause = f"it holds {name!r}, which is no part of a checkpoint"
                raise path_error(errno.EEXIST, path, f"{cause}; {remedy}")


def _saves(fs: Client, path: str) -> list[str]:
    """The directories of this checkpoint's unfinished saves. Each owner's are in order of time."""
    found, places = list[str](), _places(path)
    for place, stat in zip(places, fs.stat_many(places), strict=True):
        with ignoring(FileNotFoundError):
            names = fs.listdir(place) if stat and stat.is_dir else []
            found += (join(place, name) for name in names if name.startswith(f"{_digest(path)}-"))
    return sorted(found, key=posixpath.basename)


def _make_place(fs: Client, path: str) -> str:
    """A directory that is written back to a bucket takes no `ttl`, so the save stays above it."""
    *nearer, last = _places(path)
    for place in nearer:
        try:
            fs.mkdir(place, ttl=_TTL_SECONDS)
            return place
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
    return last


def _places(path: str) -> list[str]:
    return [join(str(above), _SAVING) for above in PurePosixPath(path).parents]


def _digest(path: str) -> str:
    return xxhash.xxh3_64_hexdigest(path.encode())


def _owner_of(name: str) -> str:
    return name.rpartition("-")[0].rpartition("-")[2]


@functools.cache
def _process_token(pid: int) -> str:
    return secrets.token_hex(8)
