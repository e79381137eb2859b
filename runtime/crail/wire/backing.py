"""The NameNode's calls for backed directories: those of readers, of backing servers and of admins.

A backing server keeps one `take_jobs` open, and reports on each job in a call of its own.
"""

# mypy: disable-error-code=empty-body
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from crail.wire import limits
from crail.wire.calls import call, update
from crail.wire.fields import Batch, Count, Label, Path, ShortBatch, Written
from crail.wire.records import Allocation, BlockPage

Text = Annotated[str, Field(max_length=limits.PATH_BYTES)]
BlockSize = Annotated[int, Field(gt=0, le=limits.MAX_BLOCK_SIZE)]
# An object's key, size, version and time.
ListedObject = tuple[Path, Count, Label, Annotated[float, Field(allow_inf_nan=False)]]
# A file's inode, and an offset and a size in it.
FileRange = tuple[Count, Count, Count]
# Which side of a conflict wins.
Keep = Literal["store", "bucket"]
UploadName = Annotated[str, Field(max_length=1024)]
OtherUploads = Annotated[tuple[UploadName, ...], Field(max_length=limits.OTHER_UPLOADS)]


class BackingOptions(NamedTuple):
    """What `crail backing` was told. The `url` has no credentials.

    The operator gives its resource's name as the `owner`, and so knows which directories are its.
    """

    url: Text
    write_back: bool = False
    refresh: Annotated[float, Field(gt=0, le=limits.TTL_SECONDS)] = 60.0
    preload: bool = False
    owner: Label = ""


class ListJob(NamedTuple):
    """List every key that follows `after`."""

    id: int
    after: str


class FetchJob(NamedTuple):
    """Read a range of one version of an object, and fill it in as blocks."""

    id: int
    key: str
    version: str
    offset: int
    size: int


class UploadJob(NamedTuple):
    """Put the file with this inode in place of the object's version `expected`, or of none.

    The file's absent ranges are in `source`, which is a key and a version.
    """

    id: int
    key: str
    expected: str | None
    inode: int
    source: tuple[str, str] | None = None


class DeleteJob(NamedTuple):
    """Delete this version of an object. An empty version stands for any empty object."""

    id: int
    key: str
    expected: str


class CheckJob(NamedTuple):
    """End an `upload` that an earlier job may have left, and look whether its change was made.

    `content` is the size and digest of what it wrote. The digest is empty if it deleted the object.
    """

    id: int
    key: str
    expected: str | None
    upload: tuple[str | None, tuple[str, ...]] | None
    content: tuple[int, str] | None


class Jobs(NamedTuple):
    listings: tuple[ListJob, ...] = ()
    fetches: tuple[FetchJob, ...] = ()
    uploads: tuple[UploadJob, ...] = ()
    deletions: tuple[DeleteJob, ...] = ()
    checks: tuple[CheckJob, ...] = ()


class Waiting(NamedTuple):
    """How long it is since the work that a client waits for moved on, and what holds it up."""

    stalled_for: float
    cause: str


# Readers


@call
def fetch_ranges(
    path: Path, wanted: ShortBatch[FileRange], ahead: Count, location: Label | None
) -> tuple[BlockPage, ...] | Waiting:
    """Has the first of these ranges fetched, and waits a moment for the start of the very first.

    That one, which is of the file at `path`, is extended by `ahead` bytes that may be needed next.
    The reply has the blocks of each range from its start, up to the first whose start is not here.
    """


@call
def load(path: Path, id: Count) -> Waiting | None:
    """Has all at or beneath a path fetched, for as long as the caller repeats this with one `id`.

    It waits a moment, and returns None once all is here.
    """


@update(once=True)
def pin(path: Path) -> tuple[str, ...]:
    """Keeps the backed files at and beneath a path from eviction. Returns the new pins' paths."""


@update(once=False, uses_reserve=True)
def take_pin_back(path: Path) -> None:
    """Ends one pin that `pin` has returned, and leaves those beneath it."""


@update(once=False, uses_reserve=True)
def unpin(path: Path) -> tuple[str, ...]:
    """Ends the pins at and beneath a path, and returns the backed paths that it covers."""


@update(once=False)
def free(paths: ShortBatch[Path]) -> int:
    """Evicts these files, if they are clean and not pinned. How many of the first are done with."""


# Backing servers


@update(once=False, always_synced=True)
def attach(path: Path, options: BackingOptions, name: Label, earlier: Count) -> int:
    """Marks a directory as backed, unless it is already, and starts a session.

    That takes the place of the server's `earlier` one, if it had any.
    """


@call
def take_jobs(session: Count, sequence: Count, moving: Batch[Count], trouble: Text | None) -> Jobs:
    """Waits a moment for jobs. `sequence` counts from 0.

    `moving` are the jobs that have moved on since the last call. `trouble` is what is wrong with
    the bucket, while its requests are being retried.
    """


@update(once=False)
def merge_listing(
    session: Count,
    job: Count,
    number: Count,
    page: Batch[ListedObject],
    unfit: Batch[tuple[Text, Label]],
    is_last: bool,
) -> bool:
    """Brings the files in line with a page of keys. False asks for the same page again.

    Pages are numbered from 0. `unfit` are keys that could not be sent as they are, with the reason.
    """


@update(once=True)
def allocate_fetched(
    session: Count, lease: Count, blocks: ShortBatch[tuple[Count, BlockSize]], avoid: Batch[Count]
) -> Allocation:
    """Grants the first few of these blocks, which are each a job and a size."""


@update(once=True)
def fill(session: Count, lease: Count, jobs: ShortBatch[Count], written: Written) -> None:
    """Ends these jobs. `written` are all their blocks, in order."""


@update(once=False)
def object_changed(session: Count, job: Count, now: ListedObject | None) -> None:
    """Ends a fetch whose object has another version now, or has gone."""


@call
def job_failed(session: Count, job: Count, code: Count, cause: Text) -> None:
    """With the code EAGAIN, the job may be tried again."""


# Write-back


@update(once=False)
def begin_persist(path: Path, keep: Keep | None) -> Count | None:
    """Decides the conflicts at and beneath a path, if told how. Returns a mark for `persisted`.

    None means that it is not done, and should be repeated.
    """


@call
def persisted(path: Path, mark: Count) -> None:
    """Waits a moment for the bucket to have all that was changed before the mark."""


@update(once=False, uses_reserve=True, always_synced=True)
def note_upload(
    session: Count, job: Count, upload: UploadName | None, others: OtherUploads
) -> None:
    """Records an upload's name or, before it has one, the names of those that are not ours."""


@update(once=False, uses_reserve=True, always_synced=True)
def permit_write(session: Count, job: Count, id: Count, size: Count, digest: Label) -> float | None:
    """Records what the job will write, and returns for how many seconds it may begin to.

    None means that the change is no longer wanted.
    """


@update(once=False, uses_reserve=True)
def write_done(session: Count, job: Count, version: Label | None) -> None:
    """Ends a job, with the version that the object has as far as write-back has changed it."""


@update(once=False, uses_reserve=True)
def write_conflicts(session: Count, job: Count, reason: Text, theirs: ListedObject | None) -> None:
    """Ends a job that has found another object than it expected."""


# Admins


@update(once=False, uses_reserve=True, always_synced=True)
def detach(path: Path, keep_dirty: bool) -> None:
    """Makes a backed directory an ordinary one. It raises EINPROGRESS until that is done."""
