"""The NameNode's calls for sets of splits, and their records."""

# mypy: disable-error-code=empty-body
import struct
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from crail.wire import limits
from crail.wire.calls import call, update
from crail.wire.fields import Batch, Count, Label, Path

SplitMode = Literal["broadcast", "queue", "local"]


class SplitPlan(NamedTuple):
    """The arguments of a set of splits, with a digest in place of the paths."""

    paths_digest: Annotated[bytes, Field(max_length=16)]
    size: Annotated[int, Field(gt=0)] | None
    mode: SplitMode
    delimiter: Annotated[bytes, Field(min_length=1, max_length=limits.DELIMITER_BYTES)] | None
    lease: Annotated[float, Field(gt=0)]
    attempts: Annotated[Count, Field(gt=0)] = 4
    seed: Count | None = None
    # False for a set that release 0.1.0 stored, which has hidden files and cuts all files alike.
    knows_formats: bool = False


class FoundSplits(NamedTuple):
    """The set of splits that has a name. A draft is "yours" to fill, or "another's"."""

    id: int
    state: Literal["yours", "another's", "complete"]
    knows_formats: bool


# An offset at which a file is cut.
CUT = struct.Struct("<Q")


class FileCuts(NamedTuple):
    """How a client has cut a file. `starts` has a CUT for each split after the first."""

    inode: Count
    size: Count
    header_size: Count
    starts: Annotated[bytes, Field(max_length=CUT.size * limits.SPLITS)]


class SplitsStatus(NamedTuple):
    """How far a set of splits has got. Those that have `failed` are set aside for good."""

    total: int
    done: int
    leased: int
    failed: int


class SplitsEpoch(NamedTuple):
    """A set of splits, as a trainer sees it. Its `id` changes each time that it is begun anew."""

    id: int
    first_id: int
    epoch: int
    seed: int | None
    """That of this epoch's order."""
    is_begun: bool
    plan: SplitPlan
    digest: str
    """Stands for its files' paths, sizes and cuts."""


class NoSplit(NamedTuple):
    """No split of the set `id` is free. `error` names those that have been set aside.

    `own` are some of the splits that the asking worker holds.
    """

    id: int
    others_hold: bool
    error: str | None
    own: tuple[int, ...] = ()


class Worker(NamedTuple):
    """`holder` tells apart the processes that have used one name."""

    name: Annotated[str, Field(min_length=1, max_length=limits.LABEL_LENGTH)]
    holder: Count
    client: Count = 0


class SplitAssignment(NamedTuple):
    """Split `number` of the set `id`. With a `delimiter`, its ends have yet to move to records'."""

    id: int
    number: int
    input_index: int
    path: str
    inode: int
    file_size: int
    offset: int
    size: int
    delimiter: bytes | None
    header_size: int
    lease: float


@update(once=True)
def begin_splits(name: Label, plan: SplitPlan, client: Count) -> FoundSplits:
    """Finds the set of this name, or else makes a draft of it, which is leased to the client."""


@update(once=True)
def add_split_inputs(id: Count, inputs: Batch[tuple[Path, FileCuts | None]], is_last: bool) -> bool:
    """Adds files to a draft, which the last of them complete. False if the draft is gone."""


@call
def compare_split_inputs(id: Count, first: Count, paths: Batch[Path], is_last: bool) -> None:
    """Raises EEXIST unless these are the set's files from number `first` on, and are unchanged."""


@update(once=True, uses_reserve=True)
def remove_splits(name: Label, id: Count) -> None:
    """Removes the set of this name if it has this id, where 0 stands for any."""


@update(once=True)
def take_split(
    name: Label, id: Count, worker: Worker, location: Label | None
) -> SplitAssignment | NoSplit:
    """The worker's next split of the set `id` or, if that is 0, of the set that has the name."""


@update(once=True, uses_reserve=True)
def settle_split(
    id: Count, worker: Worker, number: Count, done: bool, failure: Label | None
) -> None:
    """Marks a split done, or hands it back. With a `failure` that uses up an attempt."""


@call
def has_absent_holder(id: Count) -> bool:
    """Whether a split of the set is held by a process that may have died."""


@call
def find_epoch(name: Label) -> SplitsEpoch: ...


@update(once=True, uses_reserve=True)
def restart_splits(id: Count, epoch: Count, seed: Count | None) -> int:
    """Makes all splits free, in the order of `seed`. Returns the new id, or 0 if `id` is gone."""


@update(once=False, uses_reserve=True)
def finish_splits(id: Count, numbers: Batch[Count]) -> None:
    """Marks splits done, whether or not they have been handed out."""


@update(once=True, uses_reserve=True)
def hand_back_splits(id: Count, worker: Worker, numbers: Batch[Count]) -> None: ...


@call
def splits_status(name: Label) -> SplitsStatus: ...


@call
def list_splits(after: Label) -> tuple[tuple[str, SplitsStatus], ...]:
    """The next sets in name order. At the end there are none."""
