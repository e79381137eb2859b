"""What differs between the pods of each kind of server: arguments, memory and volumes."""

import math
from dataclasses import dataclass, field

from crail.wire.arena import arena_size
from crail.wire.quantities import format_size, parse_quantity
from crail_operator.api.fields import byte_quantity
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.resource import Resource
from crail_operator.api.specs import BackingSpec, DataNodeSpec, MemberSpec, NameNodeSpec
from crail_operator.manifests import backing

MIB = 1 << 20
# A backing server is only a client of the store, so it takes no calls.
PORTS = {Kind.NameNode: 9060, Kind.DataNode: 9061, Kind.ObjectServer: 9062}
HTTP_PORTS = {kind: port + 10 for kind, port in PORTS.items()} | {Kind.Backing: 9073}
DATA_DIR = "/var/lib/crail"
SOCKET_DIR = "/run/crail"

_PROCESS = 128 * MIB  # The least that a server needs for itself.
_HUGE_PAGE = 2 * MIB


@dataclass
class ServerProfile:
    memory: int  # The process's request and limit, unless the spec gives them.
    least_memory: int = _PROCESS
    args: list[str] = field(default_factory=list)
    arena: dict[str, int] = field(default_factory=dict)  # What its arena needs, by resource name.
    # Its data is on an emptyDir or on a claim, or it has none.
    empty_dir: Manifest | None = None
    claim_size: int | None = None
    storage_class: str | None = None
    mounts_socket_dir: bool = False
    grace_seconds: int | None = None  # How long it may take to stop, if not Kubernetes' default.
    secret: str | None = None  # The Secret whose keys become its variables.
    service_account: str | None = None
    takes_rack: bool = False  # Whether it is given --rack.
    takes_cluster_id: bool = False  # Whether it is given --cluster-id.


def profile_of(resource: Resource) -> ServerProfile:
    match resource.spec:
        case NameNodeSpec() as spec:
            return _namenode(spec)
        case DataNodeSpec() as spec:
            return _datanode(spec)
        case BackingSpec() as spec:
            return _backing(resource.ref.name, spec)
        case _:
            return _objectserver()


def process_memory(spec: MemberSpec, default: int) -> tuple[int, int]:
    """The request and the limit for the server itself."""
    request, limit = (
        math.ceil(parse_quantity(amounts["memory"])) if "memory" in amounts else None
        for amounts in (spec.resources.requests, spec.resources.limits)
    )
    limit = max(default, request or 0) if limit is None else limit
    return limit if request is None else request, limit


def check_memory(server: ServerProfile, limit: str | int | None) -> None:
    """Refuses a limit under which the kernel would kill the server as its store fills."""
    arena = server.arena.get("memory", 0)
    if limit is not None and (given := math.ceil(parse_quantity(limit))) < (
        needed := arena + server.least_memory
    ):
        parts = f" ({format_size(arena)} for its capacity, the rest for itself)" if arena else ""
        hint = "; m means a thousandth of a byte, so did you mean Mi?" * (0 <= given - arena < 1024)
        raise ValueError(
            f"the memory limit is {format_size(needed - given)} too low: the server needs"
            f" {format_size(needed)}{parts}: raise it or leave it out{hint}"
        )


def _namenode(spec: NameNodeSpec) -> ServerProfile:
    server = ServerProfile(
        memory=1280 * MIB + _PROCESS, least_memory=_PROCESS + 32 * MIB, takes_cluster_id=True
    )
    _, limit = process_memory(spec, server.memory)
    budget = (limit - _PROCESS) * 4 // 5
    server.args = [
        f"--dir={DATA_DIR}",
        *([f"--replication={spec.replication}"] if spec.replication else []),
        f"--sync={spec.sync}",
        f"--memory={budget // MIB}Mi",
    ]
    if spec.block_size:
        server.args.append(f"--block-size={byte_quantity(spec.block_size)}")
    if spec.storage.ephemeral:
        # With a sizeLimit, a full journal would get the pod evicted, and all files would be lost.
        server.empty_dir = {}
    else:
        server.claim_size, server.storage_class = spec.storage.size, spec.storage.storage_class_name
    return server


def _datanode(spec: DataNodeSpec) -> ServerProfile:
    tier = int(spec.medium == "Disk") if spec.tier is None else spec.tier
    server = ServerProfile(memory=192 * MIB, takes_rack=True, mounts_socket_dir=spec.local_access)
    server.args = [
        f"--dir={DATA_DIR}",
        f"--capacity={byte_quantity(spec.capacity)}",
        f"--tier={tier}",
        "--name=$(POD_NAME)",
        "--location=$(NODE_NAME)",
    ]
    if spec.local_access:
        server.args.append(f"--socket-dir={SOCKET_DIR}")
    if spec.medium != "Disk":
        # It moves its only copies first, and this allows for half of the default --repair-rate.
        server.grace_seconds = min(30 + spec.capacity // (128 * MIB), 600)
    size = arena_size(spec.capacity, MIB)
    if spec.medium == "Memory":
        # The kernel charges the pod for the arena's page tables and page index as well.
        server.arena = {"memory": size + size // 128 // MIB * MIB}
        server.empty_dir = {"medium": "Memory", "sizeLimit": byte_quantity(size + MIB)}
    elif spec.medium == "HugePages":
        server.arena = {"hugepages-2Mi": arena_size(spec.capacity, _HUGE_PAGE)}
        server.empty_dir = {"medium": "HugePages-2Mi"}
    else:
        # A file system keeps part of its volume for itself.
        server.claim_size = size + (size // 16 // MIB + 32) * MIB
        server.storage_class = spec.storage.storage_class_name
    return server


def _objectserver() -> ServerProfile:
    # This is enough for the largest attribute. The server keeps within whatever limit it has.
    return ServerProfile(memory=1024 * MIB, args=["--name=$(POD_NAME)"])


def _backing(name: str, spec: BackingSpec) -> ServerProfile:
    return ServerProfile(
        memory=512 * MIB + _PROCESS,
        least_memory=512 * MIB,
        args=backing.arguments(name, spec),
        secret=spec.secret_ref.name if spec.secret_ref else None,
        service_account=spec.service_account_name,
    )
