"""The NameNode's calls."""

# mypy: disable-error-code=empty-body
from typing import Annotated, TypeVar

from pydantic import Field

from crail.wire import limits
from crail.wire.calls import call, session_call, update
from crail.wire.records import (
    Allocation,
    AllocationRequest,
    AttrChanges,
    BlockPage,
    Checksum,
    Commands,
    Condition,
    Count,
    Endpoint,
    Entry,
    FileCuts,
    FoundSplits,
    Holdings,
    Label,
    Locality,
    Many,
    Merge,
    NoSplit,
    Opened,
    Peer,
    Policy,
    PolicyField,
    Registration,
    ReleasedBlocks,
    Renewed,
    SplitAssignment,
    SplitPlan,
    SplitsEpoch,
    SplitsStatus,
    Stat,
    Status,
    Usage,
    Worker,
)

T = TypeVar("T")
Path = Annotated[str, Field(max_length=limits.PATH_BYTES)]
Batch = Annotated[Many[T], Field(max_length=limits.BATCH)]
ShortBatch = Annotated[Many[T], Field(max_length=limits.SHORT_BATCH)]
SmallValue = Annotated[bytes, Field(max_length=limits.SMALL_VALUE)]
Written = Annotated[Many[tuple[Count, Checksum]], Field(max_length=limits.PAGE_OF_BLOCKS)]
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


# Splits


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


# DataNodes


@update(once=False, uses_reserve=True, always_synced=True)
def join(registration: Registration, rebooted: bool, needs_audit: bool) -> tuple[int, bool]:
    """Starts a session, and returns its id and whether writes must wait for a sync.

    An audit has each of the member's copies checked, while it serves.
    """


@session_call
def heartbeat(session: Count, sequence: Count, disk_fails: bool, tls: bool) -> Commands:
    """Confirms the last reply's commands, and waits a moment for more. `sequence` counts from 0."""


@update(once=False, uses_reserve=True)
def report(session: Count, outcomes: Batch[tuple[Count, bool | None]]) -> None:
    """For each job, by its generation: whether the copy is good, or None after a disk's error."""


@call
def lease_is_live(alias: Count) -> bool: ...


# ObjectServers and admins


@session_call
def announce(address: Endpoint, tls: bool) -> None:
    """An ObjectServer is listed for as long as it repeats this every few seconds."""


@session_call
def object_servers() -> tuple[str, ...]: ...


@session_call
def damaged_blocks(inode: Count) -> tuple[int, ...]:
    """Where those of a file's blocks begin whose last copy has been found damaged."""


@call
def peers() -> tuple[Peer, ...]: ...


@call
def locality(path: Path) -> Locality:
    """Other calls are served meanwhile, as for `usage`."""


@call
def hand_over(session: Count) -> int:
    """Says that the DataNode is about to stop. It asks again until nothing is left to wait for."""


@call
def expect_restart(member: Label) -> None:
    """Says that this DataNode's next stop keeps its arena, so that it needs no handover."""


@call
def status() -> Status: ...


@update(once=False, uses_reserve=True, always_synced=True)
def set_draining(member: Label, draining: bool) -> None: ...


@session_call
def forget_namenode(name: Endpoint) -> None:
    """Stops listing a NameNode that is away. Any other is refused with EBUSY."""
