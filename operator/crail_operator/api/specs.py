"""What users write. Each docstring here is the text that `kubectl explain` shows."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from crail.wire import limits
from crail.wire.tokens import GRACE_SECONDS
from crail_operator.api.fields import (
    DNS_LABEL,
    DNS_NAME,
    MAX_CLUSTER_NAME,
    BucketUrl,
    Bytes,
    Model,
    ObjectName,
    Opaque,
    ResourceList,
    StorePath,
    immutable,
    rules,
    size_schema,
    unchanged,
)

DEFAULT_SLOTS = 16

_WHOLE_PAGES = (
    "int(quantity(string(self)).asApproximateFloat()) % 4096 == 0",
    "must be a multiple of 4Ki, such as 256Ki or 4Mi",
)
_CLASS_IS_FIXED = (unchanged("storageClassName"), "storageClassName cannot be changed")


class Toleration(Model):
    key: str | None = None
    """The taint's key. With `Exists`, leave it out to match every taint."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value must equal `value`."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Leave it out to match all."""
    toleration_seconds: int | None = None
    """How long a pod stays after a NoExecute taint appears. It then goes without a drain."""


class Placement(Model):
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that a member's node must have."""
    tolerations: list[Toleration] = Field(default_factory=list)
    """Taints that a member's node may have."""
    strategy: Literal["Spread", "Pack"] = "Spread"
    """`Spread` keeps members apart, racks first. `Pack` puts them beside others of the cluster."""
    max_per_node: Annotated[int, Field(ge=1)] | None = None
    """The most members of this resource to place on one node."""
    priority: int = 0
    """Resources with a higher priority are placed first. It evicts nothing."""


class Resources(Model):
    requests: ResourceList = Field(default_factory=dict)
    """What the server is sure to get. Write half a CPU as `500m`, or as `"0.5"` in quotes."""
    limits: ResourceList = Field(default_factory=dict)
    """The most that the server may use."""


class Rdma(Model):
    resource_name: Annotated[str, Field(pattern=f"^{DNS_NAME}/[A-Za-z0-9][-A-Za-z0-9_.]*$")]
    """The device plugin's resource, such as `nvidia.com/rdma_vf`. Each member takes one unit."""
    network: Annotated[str, Field(pattern=f"^({DNS_NAME}/)?{DNS_NAME}$")] | None = None
    """A Multus attachment, as `name` or `namespace/name`."""


class Rpc(Model):
    affinity: list[Annotated[int, Field(ge=0)]] | None = None
    """The CPUs that serve calls."""
    polling: bool | None = None
    """Spin on completion queues rather than wait for events: lower latency, one busy CPU."""
    max_inline: Annotated[int, Field(ge=0)] | None = None
    """The largest message, in bytes, that is sent inside its work request."""
    recv_queue: Annotated[int, Field(ge=1)] | None = None
    """Receive buffers per connection."""
    send_queue: Annotated[int, Field(ge=1)] | None = None
    """Send buffers per connection."""
    poll_size: Annotated[int, Field(ge=1)] | None = None
    """The most completions taken in one poll."""
    cluster_size: Annotated[int, Field(ge=1)] | None = None
    """Connections per completion queue."""


class MemberSpec(Model):
    image: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    """The servers' image; by default the operator's own. A new one is set in place."""
    resources: Resources = Field(default_factory=Resources)
    """CPU and memory of the server process. A DataNode's capacity is added to them."""
    placement: Placement = Field(default_factory=Placement)
    """Where members may run, and how they are spread."""
    rdma: Rdma | None = None
    """Serve over RDMA as well. Leave it out for TCP alone."""
    rpc: Rpc = Field(default_factory=Rpc)
    """Tuning of the RPC server."""
    pod_template: Opaque = Field(default_factory=dict)
    """`metadata` and `spec` to lay over each pod as a strategic merge. The container is `crail`."""


class JournalStorage(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            _CLASS_IS_FIXED,
            (
                "!(self.ephemeral && has(self.storageClassName))",
                "an ephemeral journal has no claim: leave out storageClassName",
            ),
        )
    )

    size: Annotated[Bytes, size_schema("16Mi", "1Pi")] = Field(default="2Gi", validate_default=True)
    """The size of the journal's claim. It can grow if its class allows."""
    storage_class_name: str | None = None
    """The claim's storage class; by default the cluster's."""
    ephemeral: Annotated[bool, immutable("the journal would be lost")] = False
    """Keep the journal in the pod. When the pod goes, all files go with it."""


class SecretKey(Model):
    name: Annotated[str, Field(pattern=f"^{DNS_NAME}$")]
    """A Secret in this namespace."""
    key: str = "CRAIL_TOKEN"
    """The key that holds the token."""


class NetworkPolicy(Model):
    clients: list[Opaque] = Field(default=[{"podSelector": {}}])
    """Who may connect, as in a NetworkPolicy's `from`. By default, the pods of this namespace."""


class NameNodeSpec(MemberSpec):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.replicas) || self.replicas == 1 || !self.storage.ephemeral",
                "an ephemeral NameNode can have no standby: each needs a claim",
            )
        )
    )

    replicas: Annotated[int, Field(ge=1, le=limits.NAMENODES)] = 1
    """One leads, and the others stand by. Each has a node and a claim of its own."""
    replication: Annotated[int, Field(ge=1, le=8)] | None = None
    """Copies of each block, unless a file says otherwise. By default two, or one on one host."""
    block_size: Annotated[Bytes, size_schema("64Ki", "64Mi", _WHOLE_PAGES)] | None = None
    """The size of the blocks into which new files are cut."""
    sync: Literal["interval", "always"] = "always"
    """`always` syncs before each reply. With `interval`, a power cut may undo the last 100 ms."""
    storage: JournalStorage = Field(default_factory=JournalStorage)
    """Where the journal is kept."""
    token_secret_ref: SecretKey | None = None
    """Your own token, of 16 characters or more. By default the operator makes one."""
    token_grace_seconds: Annotated[int, Field(ge=0, le=366 * GRACE_SECONDS)] = GRACE_SECONDS
    """How long the old token lasts after a change. Lower it to cut that short."""
    tls: bool = True
    """Encrypt traffic between hosts. It can be changed while the cluster runs."""
    network_policy: NetworkPolicy | None = None
    """Let only members, the operator and these clients reach the servers. `{}` turns it on."""
    deletion_policy: Literal["Retain", "Delete"] = "Retain"
    """Whether the journal's claim and the token stay when this resource is deleted."""
    paused: bool = False
    """Hold the cluster back from the operator's upgrades. All else goes on."""


# The fields of every kind whose members join a NameNode. A docstring would end up in the CRDs.
class DependentSpec(MemberSpec):
    name_node: Annotated[
        str,
        Field(pattern=DNS_LABEL, max_length=MAX_CLUSTER_NAME),
        immutable("make a new resource for the other cluster"),
    ]
    """The NameNode, in this namespace, whose cluster the members join."""
    replicas: Annotated[int, Field(ge=0, le=10_000)] = 1
    """How many members there are. `kubectl scale` sets it."""


class ArenaStorage(Model):
    model_config = ConfigDict(json_schema_extra=rules(_CLASS_IS_FIXED))

    storage_class_name: str | None = None
    """The storage class of each member's claim; by default the cluster's."""


class DataNodeSpec(DependentSpec):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "self.medium == 'Disk' || !has(self.storage.storageClassName)",
                "storage applies only to medium: Disk",
            ),
            (
                "self.medium != 'Disk' || !has(self.rdma)",
                "rdma needs medium: Memory or HugePages, since its writes would not reach a disk",
            ),
        )
    )

    capacity: Annotated[Bytes, size_schema("1Mi", "1Pi")]
    """How many bytes each member holds. Changing it drains and replaces them one by one."""
    medium: Annotated[
        Literal["Memory", "HugePages", "Disk"],
        immutable("add a DataNode, then scale this one to 0"),
    ] = "Memory"
    """What holds the bytes: memory, 2Mi huge pages, or a claim per member."""
    tier: Annotated[int, Field(ge=0, le=15)] | None = None
    """Writes fill lower tiers first. By default 0, or 1 for `Disk`."""
    storage: ArenaStorage = Field(default_factory=ArenaStorage)
    """The claims of a `Disk` DataNode."""
    local_access: bool = False
    """Serve pods on the same node through shared memory. They mount the hostPath `/run/crail`."""
    deletion_policy: Literal["Retain", "Delete"] = "Retain"
    """Whether claims that hold blocks stay when this resource, or their cluster, is gone."""


class ObjectServerSpec(DependentSpec):
    pass


class SecretName(Model):
    name: ObjectName
    """A Secret in this namespace."""


class BackingSpec(DependentSpec):
    # This rule is on the spec, since the refusal of a field would repeat the field's value.
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!self.url.matches('://[^/@]*:[^@]*@|[?]')",
                "url may hold no password or query, since many can read it: put keys in secretRef",
            ),
            (
                # In Azure's URLs it is the container that stands before the @.
                "!self.url.matches('://[^/]*@') || self.url.matches('(?i)^ *(abfss?|az)://')",
                "url may hold no user, since that may be a token: put it in secretRef",
            ),
        )
    )

    path: StorePath
    """The directory in the store where the objects appear."""
    url: BucketUrl
    """The bucket and a prefix, such as `s3://bucket/images`, or another fsspec URL."""
    secret_ref: SecretName | None = None
    """Its keys, such as `AWS_ACCESS_KEY_ID`, become variables. A change replaces the pods."""
    service_account_name: ObjectName | None = None
    """The pods' service account, for a bucket that trusts a workload identity."""
    write_back: bool = False
    """Send changes to the bucket. Otherwise the directory is read-only."""
    preload: bool = False
    """Load every object now. `status.preloaded` shows how far that is."""
    refresh_seconds: Annotated[int, Field(ge=1, le=7 * 86400)] | None = None
    """How soon a change in the bucket shows. By default 60."""


class CrailNodeSpec(Model):
    slots: Annotated[int, Field(ge=0, le=1000)] = DEFAULT_SLOTS
    """The most members that this node takes, of all clusters together."""
    reserved: ResourceList = Field(default_factory=dict)
    """Amounts that members may not use, such as `memory: 8Gi`."""
    unschedulable: bool = False
    """Place no more members here. Those that are here stay."""
