"""What the backing server needs of a bucket, whichever service keeps it.

Every method blocks, may be called from many threads, and retries what is worth retrying. What it
raises is an `OSError` whose text is fit for a log or a status: it holds no credential.
"""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from crail.backing.retries import Retrier

PAGE = 1000

Source = Callable[[int], bytes | bytearray]
"""Returns exactly so many more bytes of what is being written."""
Progress = Callable[[], None]


class Listed(NamedTuple):
    key: str
    """Relative to the bucket's URL, and just as the bucket has it."""
    size: int
    version: str
    mtime: float


class Unreadable(Listed):
    """A name that can be listed but not read. It has the reason in place of a version."""


class Changed(OSError):
    """The object is not the version that was named. It may be gone, or be there unexpectedly."""

    def __init__(self, url: str) -> None:
        super().__init__(errno.ESTALE, "the object has changed in the bucket", url)


class Guard(Protocol):
    """Hears of each step of a change before it is taken, and may raise to prevent it.

    A writer can die at any moment, so whatever it may leave behind must first be on record.
    """

    def beginning(self, others: Sequence[str]) -> None:
        """An upload is about to begin. `others` are those of its key that are somebody else's."""

    def begun(self, upload: str) -> None:
        """This is the upload's name, by which `Bucket.abandon` ends it."""

    def permit(self) -> float:
        """The object is about to change. Returns until when it may, by `time.monotonic`."""


class Bucket(ABC):
    def __init__(self, url: str, retrier: Retrier) -> None:
        self.url = url
        self._retrier = retrier

    @abstractmethod
    def check(self) -> None:
        """Raises what is wrong with the URL or the keys, without retrying for long."""

    @abstractmethod
    def pages(self, prefix: str = "", after: str = "") -> Iterator[list[Listed]]:
        """Lists in ascending order the keys that begin with `prefix`, and follow `after` if any."""

    @abstractmethod
    def head(self, key: str) -> Listed | None: ...

    @abstractmethod
    def read_into(
        self,
        key: str,
        version: str,
        offset: int,
        buffer: bytearray | memoryview,
        progress: Progress | None = None,
    ) -> None:
        """Fills the buffer from that version alone, or raises `Changed`."""

    def read(self, key: str, version: str, offset: int, length: int) -> bytearray:
        buffer = bytearray(length)
        self.read_into(key, version, offset, buffer)
        return buffer

    @abstractmethod
    def write(
        self,
        key: str,
        size: int,
        source: Source,
        expected: str | None,
        guard: Guard,
        like: str | None = None,
    ) -> str:
        """Puts a whole object in place of version `expected`, or of none. Returns its version.

        On S3 it gets the content type and other metadata of the object with the key `like`.
        `Changed` may also mean that an attempt whose answer was lost has succeeded.
        """

    @abstractmethod
    def delete(self, key: str, expected: str, guard: Guard) -> None:
        """Deletes that version, or raises `Changed`. An object that is gone already is no error."""

    @abstractmethod
    def abandon(self, key: str, upload: str | None, others: Sequence[str] = ()) -> None:
        """Ends an upload of which a `Guard` heard, so that it can never become an object.

        Without a name, it is the one that may have begun since `others` were seen.
        """

    def close(self) -> None:
        """Ends the retries of every thread."""
        self._retrier.close()

    def url_of(self, key: str) -> str:
        return f"{self.url.removesuffix('/')}/{key}" if key else self.url

    def _expect(self, key: str, expected: str | None) -> None:
        found = self.head(key)
        if (found.version if found else None) != expected:
            raise Changed(self.url_of(key))
