"""The NameNode's calls for files, blocks and leases.

The rest are in `splits`, `cluster`, `backing` and `replication`.
"""

# mypy: disable-error-code=empty-body
from typing import Annotated

from pydantic import Field

from crail.wire import limits
from crail.wire.calls import call, session_call, update
from crail.wire.fields import Batch, Checksum, Count, Label, Path, ShortBatch, Written
from crail.wire.records import (
    Allocation,
    AllocationRequest,
    AttrChanges,
    BlockPage,
    Condition,
    Entry,
    Holdings,
    Merge,
    Opened,
    Policy,
    PolicyField,
    ReleasedBlocks,
    Renewed,
    Stat,
    Usage,
)

SmallValue = Annotated[bytes, Field(max_length=limits.SMALL_VALUE)]
# From `pack_placed`, which takes 32 bytes a block.
Placed = Annotated[bytes, Field(max_length=32 * limits.PAGE_OF_BLOCKS)]

Value = Annotated[bytes | Opened, Field(union_mode="left_to_right")]
# The file's new id or, if `Condition.hold` was granted, the new version with no blocks listed.
Committed = Annotated[int | Opened, Field(union_mode="left_to_right")]

# Reading


@call
def get(path: Path) -> Value:
    """A small file's bytes, or where a larger one's are."""


@call
def get_many(paths: Batch[Path]) -> tuple[Value | None, ...]:
    """Answers for as many of the first paths as fit one message."""


@call
def open_file(path: Path) -> Opened: ...


@call
def reopen(path: Path, inode: Count, offset: Count) -> Opened:
    """A file that was at `path`, wherever it is now, with its blocks from `offset`."""


@call
def blocks(path: Path, inode: Count, offset: Count) -> BlockPage:
    """The blocks of a file, from the one that holds `offset`."""


@call
def stat(path: Path) -> Stat: ...


@call
def stat_many(paths: Batch[Path]) -> tuple[Stat | None, ...]: ...


@call
def attrs(path: Path) -> dict[str, bytes]: ...


@call
def list_names(path: Path, after: Path) -> tuple[str, ...]:
    """A directory's next names. A page that is not full is the last."""


@call
def list_entries(path: Path, after: Path) -> tuple[tuple[str, Stat], ...]: ...


@call
def look_up(path: Path) -> Entry | None: ...


@call
def list_with_attrs(path: Path, after: Path) -> tuple[tuple[str, Entry], ...]: ...


@call
def usage(path: Path) -> Usage:
    """Other calls are served while it adds up, so what changes meanwhile may be left out."""


# Changing. A `policy` or `condition` of None stands for the defaults, and is quicker to check.


@update(once=True)
def put(path: Path, value: SmallValue, policy: Policy | None, condition: Condition | None) -> int:
    """Keeps a small value and returns its id, or 0 if it must go to a DataNode instead."""


@update(once=True)
def put_many(files: Batch[tuple[Path, SmallValue]], policy: Policy | None) -> int:
    """How many of the first files were kept; the rest must go to DataNodes."""


@update(once=True)
def put_each(
    paths: ShortBatch[Path],
    values: ShortBatch[SmallValue],
    policy: Policy | None,
    condition: Condition | None,
) -> tuple[int | None, ...]:
    """What `put` returns for each, or None where it has done nothing and `put` must be asked."""


@update(once=True)
def put_after(
    path: Path, value: SmallValue, replaces: Count, files: ShortBatch[tuple[Path, SmallValue]]
) -> int:
    """As a conditional `put`, but it first keeps other files, if the condition holds.

    It returns 0, with `path` unchanged, if any of them all must go to a DataNode.
    """


@update(once=True)
def append(
    path: Path, value: SmallValue, policy: Policy | None, condition: Condition
) -> tuple[bool, Merge | None]:
    """False if the value must go to a DataNode instead. Also the merge that is now due, if any."""


@update(once=True)
def put_and_hold(path: Path, value: SmallValue, policy: None, condition: Condition) -> Committed:
    """As `put`, whose own reply stays a plain number for the sake of speed."""


@update(once=True)
def rewrite_value(path: Path, value: SmallValue, condition: Condition) -> Committed:
    """As `put`, but the file keeps all else that is set on it."""


@update(once=True)
def mkdir(path: Path, policy: Policy | None) -> None: ...


@update(once=True)
def set_evictable(path: Path, policy: Policy | None, evictable: bool) -> None:
    """As `mkdir`, and it makes the directory evictable or ordinary."""


@update(once=True)
def make_directory(path: Path, attrs: AttrChanges) -> Entry:
    """As POSIX's `mkdir`: the name must be free, and its parent must exist."""


@update(once=True)
def configure(paths: ShortBatch[Path], given: Policy, cleared: Batch[PolicyField]) -> int:
    """Sets and clears fields of their policies, and says how many of the paths exist."""


@update(once=True)
def set_attrs(path: Path, changes: AttrChanges) -> None: ...


@update(once=True)
def rename(old: Path, new: Path, replace: bool) -> None: ...


@update(once=True)
def rename_new(old: Path, new: Path) -> None:
    """As `rename`, but it raises EEXIST rather than replace anything."""


@update(once=True, uses_reserve=True)
def remove(path: Path, recursive: bool) -> None: ...


# Leases


@session_call
def renew(client: Count, holdings: Holdings, is_last: bool) -> Renewed:
    """Renews leases, and has this connection watched as the sign that the client lives.

    A client reports all that it holds in one or more of these calls, and marks the last.
    """


@session_call
def lapsed_sessions(
    sessions: Batch[Label], lease_times: Annotated[float, Field(gt=0)]
) -> tuple[str, ...]:
    """Those of the HDF5 sessions that have been silent for this multiple of the lease time."""


@session_call
def live_sessions(sessions: Batch[Label]) -> tuple[str, ...]:
    """Those whose process lives right now. It raises EAGAIN while that is unsure of any."""


@session_call
def session_group(group: Label) -> tuple[str, ...]:
    """The sessions that may be live, and whose names are `group`, a colon and anything."""


# Holds. A client numbers its own.


@update(once=False, uses_reserve=True)
def hold_file(path: Path, client: Count, number: Count) -> Opened:
    """As `open_file`. If the file has blocks, they stay until the hold is released."""


@session_call
def renew_holds(client: Count, released: Batch[Count]) -> int | None:
    """How many holds the client has left. None asks it to list them."""


@update(once=False, uses_reserve=True)
def begin_listing_holds(client: Count) -> int:
    """A ticket for `list_holds`. The holds from before this call end with that listing."""


@session_call
def list_holds(
    client: Count, ticket: Count, holds: Batch[tuple[Count, Count]], is_last: bool
) -> bool:
    """Each hold is its number and an inode. False if the listing must begin again."""


@update(once=False, uses_reserve=True)
def end_holds(client: Count) -> None:
    """The client is no holder any more, unless it has a hold."""


# Writing blocks


@update(once=True)
def open_lease(client: Count) -> tuple[int, float]:
    """A lease, and the seconds that it lasts unless it is renewed."""


@update(once=True)
def allocate(
    lease: Count, path: Path, policy: Policy | None, want: AllocationRequest
) -> Allocation: ...


@update(once=False, uses_reserve=True)
def give_back(lease: Count, returned: ReleasedBlocks) -> None: ...


@update(once=True)
def publish(
    lease: Count, path: Path, written: Written, policy: Policy | None, condition: Condition | None
) -> int:
    """Makes a file of the written blocks, each a key and a checksum, and returns its id."""


@call
def leased_block(lease: Count, path: Path, key: Count) -> BlockPage:
    """Where a block is that has not been published, so that its writer can read it back."""


@update(once=True)
def publish_placed(
    lease: Count, path: Path, placed: Placed, policy: Policy | None, condition: Condition | None
) -> Committed:
    """As `publish`, for blocks and holes from `pack_placed`."""


@update(once=True)
def rewrite(
    lease: Count, path: Path, placed: Placed, size: Count, condition: Condition
) -> Committed:
    """Puts blocks from `pack_placed` in place of whole old ones, and cuts the file to `size`."""


@update(once=True)
def stage(lease: Count, path: Path, draft: Count, placed: Placed, rewrites: Count) -> int:
    """Adds the next blocks to a draft, for a file with too many for one call, and returns its id.

    A `draft` of 0 begins one. `rewrites` is the id of the file that it will change, or 0.
    """


@update(once=True)
def publish_draft(
    lease: Count,
    path: Path,
    draft: Count,
    size: Count,
    policy: Policy | None,
    condition: Condition | None,
) -> Committed:
    """As `publish_placed` or `rewrite`, for the blocks of a draft."""


@call
def plan_merge(path: Path, added: Count) -> Merge | None:
    """The merge that is due after an append of `added` bytes in blocks."""


@update(once=True)
def merge_blocks(lease: Count, path: Path, merge: Merge, written: tuple[Count, Checksum]) -> None:
    """It changes neither the file's bytes nor its id."""


@session_call
def suspect(inode: Count, offset: Count, generation: Count) -> None:
    """A reader found this copy wrong. Its DataNode is told to check it."""
