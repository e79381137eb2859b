"""What the operator reports. Each docstring here is the text that `kubectl explain` shows."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from crail_operator.api.fields import Model
from crail_operator.api.names import Manifest

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class StatusModel(Model):
    model_config = ConfigDict(populate_by_name=True)

    def manifest(self) -> Manifest:
        return self.model_dump(by_alias=True, exclude_none=True)


class Condition(StatusModel):
    type: str
    """`Ready`: all members serve as the spec says. `Degraded`: data is missing or at risk."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The cause in one word."""
    message: str
    """The cause in full."""
    last_transition_time: Time
    """When `status` last changed."""
    observed_generation: int
    """The generation of the spec that this describes."""


class Refusal(StatusModel):
    node: str
    """The node that did not take a member."""
    message: str
    """What the scheduler or the kubelet said."""
    count: int
    """How many times in a row."""
    retry_at: Time
    """When the node may be tried again."""


class ResourceStatus(StatusModel):
    observed_generation: int | None = None
    """The generation of the spec that this describes."""
    conditions: list[Condition] | None = None
    """`Ready`; for a NameNode or a Backing, `Degraded`; and for a NameNode, `Upgraded`."""
    replicas: int | None = None
    """How many members have a pod."""
    ready_replicas: int | None = None
    """How many members serve."""
    selector: str | None = None
    """The label selector of the members' pods."""
    refusals: list[Refusal] | None = None
    """Nodes that lately refused a member."""


class DataNodeStatus(ResourceStatus):
    used: str | None = None
    """The space that blocks take, with their copies, rounded."""
    free: str | None = None
    """The space that is left for new blocks, rounded."""
    last_update_time: Time | None = None
    """When the figures last changed. They stay as they are while the NameNode does not answer."""


class BackingFigures(StatusModel):
    files: int | None = None
    """How many files the directory has."""
    size: str | None = None
    """Their size, rounded."""
    resident_files: int | None = None
    """How many of them are wholly in the store."""
    resident: str | None = None
    """How much is in the store, rounded."""
    dirty_files: int | None = None
    """How many files have changes that the bucket lacks."""
    dirty: str | None = None
    """Their size, rounded."""
    dirty_since: Time | None = None
    """When the oldest of those changes was made."""
    conflicting_files: int | None = None
    """How many dirty files are held back, because their objects have changed too."""
    refused_keys: int | None = None
    """How many objects are left out, because their keys make no path."""
    preloaded: str | None = None
    """With `preload`, how far that is, up to `100%`."""


class BackingStatus(BackingFigures, ResourceStatus):
    last_update_time: Time | None = None
    """When the figures last changed. They stay as they are while the NameNode does not answer."""


class Installed(StatusModel):
    image: str
    """The image of members whose spec names none."""
    image_pull_policy: str
    """The members' pull policy."""
    image_pull_secrets: list[str]
    """The Secrets with which their images are pulled."""


class Upgrade(StatusModel):
    since: Time
    """When the cluster's turn began."""
    ready_members: int
    """How many members were ready then. As many must be ready before the next cluster's turn."""


class NameNodeStatus(DataNodeStatus):
    missing_blocks: int | None = None
    """How many blocks have no good copy in reach."""
    under_replicated_blocks: int | None = None
    """How many blocks are short of copies."""
    leader: str | None = None
    """The pod that leads."""
    in_sync: int | None = None
    """How many members hold every acknowledged change, the leader included."""
    url: str | None = None
    """Where clients connect."""
    cluster_id: str | None = None
    """The id of the cluster's journal. The NameNode starts on no other, unless it is ephemeral."""
    old_token_until: Time | None = None
    """After a change of token, when the servers will stop accepting the one before it."""
    installed: Installed | None = None
    """The chart's values that this cluster has been given. They trail while an upgrade waits."""
    upgrade: Upgrade | None = None
    """The upgrade that is under way."""


class Assignment(StatusModel):
    slot: int
    """The slot's number."""
    cluster: str
    """The member's cluster, as `namespace/name`."""
    pod: str
    """The member's pod."""


class Summary(StatusModel):
    slots: str
    """Slots in use, and in all."""
    cpu_free: str
    """Free CPUs."""
    memory_free: str
    """Free memory, rounded."""
    rdma_free: str
    """Free units of the resources that a `spec.rdma` names, or that have `rdma` in their name."""


class CrailNodeStatus(StatusModel):
    alive: bool
    """Whether the Node exists and is Ready."""
    rack: str | None = None
    """The value of the Node's rack label."""
    total: dict[str, str]
    """The Node's allocatable amounts, less `spec.reserved`."""
    used: dict[str, str]
    """What all pods on the node request, with the members that are on their way to it."""
    free: dict[str, str]
    """`total` less `used`. A dead node has nothing free."""
    assignments: list[Assignment]
    """The members on this node."""
    summary: Summary
    """The columns of `kubectl get crailnodes`."""
