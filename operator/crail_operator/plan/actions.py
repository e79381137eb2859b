"""What a plan asks for. The actions of one resource are carried out in order, until one fails."""

from typing import NamedTuple

from crail_operator.api.names import Manifest
from crail_operator.api.objects import Ref


class Create(NamedTuple):
    manifest: Manifest


class Patch(NamedTuple):
    target: Manifest
    changes: Manifest


class Delete(NamedTuple):
    target: Manifest
    force: bool = False


class SetStatus(NamedTuple):
    target: Manifest
    status: Manifest


class SetDraining(NamedTuple):
    namenode: Ref
    member_id: str
    draining: bool


class Notify(NamedTuple):
    """An Event on the resource."""

    reason: str
    message: str
    warning: bool = False


Action = Create | Patch | Delete | SetStatus | SetDraining | Notify


class Hold(NamedTuple):
    """Why a resource is not Ready."""

    reason: str
    message: str


class Batch(NamedTuple):
    subject: Manifest
    actions: list[Action]
    ready: bool = True
    unplaced: int = 0


def annotate(target: Manifest, annotations: dict[str, str | None]) -> Patch:
    return Patch(target, {"metadata": {"annotations": annotations}})
