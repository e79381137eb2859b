"""The arbiter: one small text that changes by compare-and-swap, within every NameNode's reach."""

import errno
import fcntl
import os
import pkgutil
import secrets
from pathlib import Path
from typing import Protocol

import xxhash

from crail.net.host import sync_directory

_MOST_BYTES = 64 << 10


class Arbiter(Protocol):
    """Its methods block, and are called from threads. Each raises OSError if it gets no answer."""

    # For how long after a hand-over new clients may still be sent to the old leader.
    linger_seconds: float

    def read(self) -> tuple[str | None, str]:
        """The text, or None if there is none, and its version. It must not come from a cache."""

    def swap(self, version: str, text: str) -> str | None:
        """Stores `text` if the version is still this one, and returns the new version, or None.

        After an OSError the swap may have been made, or may yet be.
        """

    def announce(self, name: str) -> None:
        """Sends clients to the member of this name, which leads. It is repeated now and then."""


def load_arbiter(argument: str, plugin: str | None) -> Arbiter:
    """`plugin` is `module:factory`. Without one, the argument names a file."""
    if plugin is None:
        return FileArbiter(Path(argument))
    try:
        factory = pkgutil.resolve_name(plugin)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load the arbiter {plugin}: {error}") from None
    arbiter: Arbiter = factory(argument)
    return arbiter


class FileArbiter:
    """A file on a file system with working locks. Its version is its checksum."""

    linger_seconds = 0.0

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        remedy = "--arbiter names a file that every NameNode can reach"
        if self._path.is_dir():
            raise OSError(errno.EISDIR, f"it is a directory; {remedy}", str(self._path))
        if not self._path.parent.is_dir():
            raise OSError(errno.ENOENT, f"no such directory; {remedy}", str(self._path.parent))

    def read(self) -> tuple[str | None, str]:
        try:
            with self._path.open("rb") as file:
                stored = file.read(_MOST_BYTES)
        except FileNotFoundError:
            return None, ""
        return stored.decode(errors="replace").strip() or None, xxhash.xxh3_128_hexdigest(stored)

    def swap(self, version: str, text: str) -> str | None:
        stored = f"{text}\n".encode()
        new = self._beside(secrets.token_hex(8))
        try:
            with new.open("xb") as file:
                file.write(stored)
                file.flush()
                os.fsync(file.fileno())
            # Nothing slow is done under the lock: a member that froze with it would stop them all.
            with self._beside("lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self.read()[1] != version:
                    return None
                new.replace(self._path)
        except BlockingIOError:
            return None
        finally:
            new.unlink(missing_ok=True)
        sync_directory(self._path.parent)
        return xxhash.xxh3_128_hexdigest(stored)

    def announce(self, name: str) -> None:
        """Clients have every member's address, and find the leader by themselves."""

    def _beside(self, suffix: str) -> Path:
        return self._path.with_name(f"{self._path.name}.{suffix}")
