"""The client's methods, written once for both kinds of client.

The client for asyncio inherits them, and the blocking one runs each to its end. Methods that return
a file or an iterator are not here, since those objects differ between the two.
"""

from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, Literal, overload

from crail.client.core import (
    arguments,
    batches,
    fetching,
    listings,
    persisting,
    pins,
    policies,
    writing,
)
from crail.client.core.arguments import Attrs, normalize_all, write_policy
from crail.client.core.buffers import Buffer, readable_bytes, writable_bytes
from crail.client.core.driver import Driver
from crail.client.core.locations import BlockLocation, block_locations
from crail.client.core.reading import get_into, read_whole
from crail.client.core.requests import UNANSWERED, ask, ask_again
from crail.client.core.splits import sets
from crail.client.core.splits.consumer import SplitConsumer
from crail.client.core.version import FileVersion, open_file
from crail.client.core.writable import WritableFile, open_writable
from crail.wire import limits
from crail.wire import namenode as calls
from crail.wire import splits as split_calls
from crail.wire.paths import PathLike, normalize
from crail.wire.records import Policy, PolicyField, Stat, Usage
from crail.wire.splits import SplitMode, SplitsStatus


class Operations:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._known_sets = sets.KnownSets()

    async def get(self, path: PathLike) -> bytes:
        path = normalize(path)
        try:  # This spells `ask` out, which makes a small get a tenth faster.
            value = await self._driver.call(calls.get, path)
        except UNANSWERED as error:
            value = await ask_again(self._driver, path, calls.get, (path,), error)
        return value if type(value) is bytes else await read_whole(self._driver, path, value)

    @overload
    async def get_many(
        self, paths: Iterable[PathLike], *, on_error: Literal["raise"] = "raise"
    ) -> list[bytes | None]: ...

    @overload
    async def get_many(
        self, paths: Iterable[PathLike], *, on_error: Literal["return"]
    ) -> list[bytes | OSError | None]: ...

    async def get_many(self, paths: Iterable[PathLike], *, on_error: str = "raise") -> list[Any]:
        """Each file's bytes, or None where it is missing.

        A file that cannot be read raises or, with `on_error="return"`, has its error in its place.
        """
        keep_errors = batches.returns_errors(on_error)
        return await batches.get_many(self._driver, normalize_all(paths), keep_errors)

    async def get_into(self, path: PathLike, buffer: Buffer) -> int:
        """Reads a file into the start of a buffer, array or CPU tensor, and returns its size."""
        return await get_into(self._driver, normalize(path), writable_bytes(buffer))

    async def get_many_into(
        self, buffers: Mapping[Any, Buffer], *, on_error: Literal["raise", "return"] = "raise"
    ) -> list[Any]:
        """Reads each file into its buffer. It returns sizes in order, as `get_many` does bytes."""
        paths, views = arguments.buffers_to_fill(buffers)
        keep_errors = batches.returns_errors(on_error)
        return await batches.get_many_into(self._driver, paths, views, keep_errors)

    async def put(
        self,
        path: PathLike,
        data: Buffer,
        *,
        replaces: int | None = None,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        attrs: Attrs | None = None,
    ) -> int:
        """Writes a file, whole or not at all, and returns its id.

        With `replaces` it writes only if that is still the file's id, and else raises ESTALE.
        An id of 0 stands for no file, and then the error is FileExistsError.
        """
        policy = write_policy(tier, replication, ttl)
        path, value = normalize(path), data if type(data) is bytes else readable_bytes(data)
        is_plain = replaces is None and attrs is None
        condition = None if is_plain else arguments.put_condition(path, replaces, attrs)
        if len(value) <= limits.SMALL_VALUE:
            id = await ask(self._driver, path, calls.put, path, bytes(value), policy, condition)
            if id:
                return id
        return await writing.put_blocks(self._driver, path, memoryview(value), policy, condition)

    async def put_many(
        self,
        files: Mapping[Any, Buffer],
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        on_error: Literal["raise", "return"] = "raise",
    ) -> dict[str, OSError]:
        """Writes many files, each whole or not at all. One that fails does not stop the others.

        It then raises the first error or, with `on_error="return"`, returns them all by path.
        """
        views, keep_errors = arguments.files_to_put(files), batches.returns_errors(on_error)
        errors = await batches.put_many(self._driver, views, write_policy(tier, replication, ttl))
        if errors and not keep_errors:
            raise batches.first_of(errors)
        return errors

    async def stat(self, path: PathLike) -> Stat:
        path = normalize(path)
        return await ask(self._driver, path, calls.stat, path)

    async def exists(self, path: PathLike) -> bool:
        return (await self.stat_many([path]))[0] is not None

    async def stat_many(self, paths: Iterable[PathLike]) -> list[Stat | None]:
        return await batches.stat_many(self._driver, normalize_all(paths))

    async def mkdir(
        self,
        path: PathLike,
        *,
        tier: int | None = None,
        replication: int | None = None,
        ttl: float | None = None,
        evictable: bool | None = None,
    ) -> None:
        """Makes a directory, which may exist. `configure` explains the first three values.

        An `evictable` one is a cache: its entries go, each as a whole and the least recently used
        first, when any write needs their room. False makes it an ordinary directory again.
        """
        if evictable not in (None, True, False):
            raise TypeError(f"evictable must be True or False, not {evictable!r}")
        path, policy = normalize(path), write_policy(tier, replication, ttl)
        if evictable is None:
            await ask(self._driver, path, calls.mkdir, path, policy)
        else:
            await ask(self._driver, path, calls.set_evictable, path, policy, bool(evictable))

    async def configure(
        self,
        path: PathLike,
        *,
        tier: int | EllipsisType | None = ...,
        replication: int | EllipsisType | None = ...,
        ttl: float | EllipsisType | None = ...,
        recursive: bool = False,
    ) -> None:
        """Changes what is named, in place. None clears it. Copies follow in the background.

        A directory's `tier` and `replication` are those of its new children or, with `recursive`,
        of all beneath it. A `ttl` is in seconds, from now and then from each change. A directory's
        applies to each of its entries as a whole.
        """
        named: dict[PolicyField, Any] = {"tier": tier, "replication": replication, "ttl": ttl}
        given = write_policy(*(None if value is ... else value for value in named.values()))
        cleared = tuple(field for field, value in named.items() if value is None)
        path = normalize(path)
        await policies.configure(self._driver, path, given or Policy(), cleared, recursive)

    async def attrs(self, path: PathLike) -> dict[str, bytes]:
        path = normalize(path)
        return await ask(self._driver, path, calls.attrs, path)

    async def set_attrs(self, path: PathLike, attrs: Attrs) -> None:
        """Sets these attributes at once, and keeps the others. A value of None removes one."""
        path = normalize(path)
        await ask(self._driver, path, calls.set_attrs, path, arguments.attr_changes(path, attrs))

    async def listdir(self, path: PathLike = "/") -> list[str]:
        """A directory's names, sorted."""
        return await listings.list_names(self._driver, normalize(path))

    async def usage(self, path: PathLike = "/") -> Usage:
        """Adds up a file, or all the files beneath a directory."""
        path = normalize(path)
        return await ask(self._driver, path, calls.usage, path)

    async def load(self, path: PathLike, pin: bool = False) -> None:
        """Fetches all that is only in a bucket, at or beneath a path, and waits for it.

        With `pin`, nothing there is evicted until `free`.
        """
        await (pins.load_pinned if pin else fetching.load)(self._driver, normalize(path))

    async def free(self, path: PathLike) -> None:
        """Ends the pins at and beneath a path, and evicts all there that a bucket has too."""
        await pins.free(self._driver, normalize(path))

    async def persist(
        self, path: PathLike, *, keep: Literal["store", "bucket"] | None = None
    ) -> None:
        """Returns once the bucket has every change that was made at or beneath a path.

        It raises ESTALE if somebody else has changed one of those objects. `keep` ends such
        conflicts: "store" overwrites the objects, and "bucket" drops the store's changes.
        """
        await persisting.persist(self._driver, normalize(path), keep)

    async def rename(self, old: PathLike, new: PathLike, replace: bool = False) -> None:
        """Moves a file in place of any file, or a directory in place of any empty one, at once.

        With `replace` it takes the place of whatever is at `new`, even a whole tree.
        """
        old = normalize(old)
        await ask(self._driver, old, calls.rename, old, normalize(new), bool(replace))

    async def remove(self, path: PathLike, recursive: bool = False) -> None:
        path = normalize(path)
        await ask(self._driver, path, calls.remove, path, bool(recursive))

    async def locations(self, path: PathLike) -> list[BlockLocation]:
        return await block_locations(self._driver, normalize(path))

    async def create_splits(
        self,
        name: str,
        paths: PathLike | Iterable[PathLike],
        size: int | str | None = None,
        mode: SplitMode = "local",
        delimiter: bytes | None = None,
        lease: float = 30,
        attempts: int = 4,
        seed: int | None = None,
    ) -> None:
        """Cuts files, and those below directories, into splits of `size`, or one for each file.

        With a `delimiter`, every record is in exactly one split. In the mode "broadcast" every
        worker gets every split; in "queue" each split goes to one worker; "local" is a queue that
        prefers the worker's location. A `seed` shuffles the order. Below a directory, names that
        begin with _ or . are passed over.

        Creating again does nothing, and raises FileExistsError if arguments or input differ.
        """
        name = arguments.checked_label("the name of splits", name)
        given = arguments.normalize_one_or_all(paths)
        plan = arguments.split_plan(given, size, mode, delimiter, lease, attempts, seed)
        await sets.create(self._driver, self._known_sets, name, given, plan)

    async def splits_status(self, name: str) -> SplitsStatus:
        name = arguments.checked_label("the name of splits", name)
        return await ask(self._driver, name, split_calls.splits_status, name)

    async def remove_splits(self, name: str) -> None:
        """Does nothing if the set is gone already, so every worker may do it."""
        name = arguments.checked_label("the name of splits", name)
        await sets.remove(self._driver, self._known_sets, name)

    async def _open(
        self,
        path: PathLike,
        mode: str,
        text_options: tuple[str | None, ...],
        policy_fields: tuple[int | None, int | None, float | None],
        attrs: Attrs | None,
    ) -> tuple[FileVersion | WritableFile, arguments.OpenMode]:
        path, policy = normalize(path), write_policy(*policy_fields)
        parsed = arguments.open_mode(path, mode, policy, attrs, text_options)
        if not parsed.writes:
            return await open_file(self._driver, path), parsed
        changes = () if attrs is None else arguments.attr_changes(path, attrs)
        return await open_writable(self._driver, path, parsed, policy, changes), parsed

    def _consumer(self, name: str, worker: str | None) -> SplitConsumer:
        return SplitConsumer(self._driver, self._known_sets, name, worker)
