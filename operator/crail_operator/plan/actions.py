"""What a plan asks for. The actions of one resource are carried out in order, until one fails."""

from typing import NamedTuple

from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref


class Create(NamedTuple):
    manifest: Manifest


class Patch(NamedTuple):
    target: Manifest
    changes: Manifest


class Adopt(NamedTuple):
    """Gives an object that has no owner one, after a fresh look at that owner."""

    target: Manifest
    owner_reference: Manifest


class Delete(NamedTuple):
    target: Manifest
    force: bool = False


class SetStatus(NamedTuple):
    target: Manifest
    status: Manifest


class SetDraining(NamedTuple):
    """A call to the NameNode that starts or cancels the drain of a DataNode."""

    namenode: Ref
    member_id: str
    draining: bool


class ExpectRestart(NamedTuple):
    """Tells the NameNode that a DataNode is about to restart in its pod, and keeps its blocks."""

    namenode: Ref
    member_id: str


class ForgetNameNode(NamedTuple):
    """Tells the leader that a member which is away will not be back."""

    namenode: Ref
    name: str


class Detach(NamedTuple):
    """Tells the NameNode that a directory is no longer backed. The bucket is not touched."""

    namenode: Ref
    path: str
    keep_dirty: bool  # Whether dirty files become ordinary ones. Otherwise it is refused for them.


class DryRun(NamedTuple):
    """Asks whether a pod would be admitted. The next round has the answer, under this key."""

    key: str
    pod: Manifest


class Notify(NamedTuple):
    """Records an Event on the resource."""

    reason: str
    message: str
    warning: bool = False


Write = Create | Patch | Adopt | Delete | SetStatus
"""The actions that change an object which the next round will read."""

Action = Write | SetDraining | ExpectRestart | ForgetNameNode | Detach | DryRun | Notify


class Blocker(NamedTuple):
    """One reason why a resource is not Ready, as its condition will show it."""

    reason: str
    message: str


class Batch(NamedTuple):
    """One round's actions for one resource or CrailNode."""

    subject: Manifest
    actions: list[Action]
    ready: bool = True
    unplaced: int = 0  # How many of its members fit on no node.


def annotate(target: Manifest, annotations: dict[str, str | None]) -> Patch:
    """Sets annotations. A value of None removes one."""
    return Patch(target, {"metadata": {"annotations": annotations}})
