"""Checks this host and its way to each DataNode. Whatever fails comes with its remedy."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from crail.client.blocking.session import ClientSession
from crail.client.settings import chosen_transport, resolve
from crail.endpoints.base import Access, Unavailable
from crail.endpoints.group import TRANSPORTS, EndpointGroup
from crail.net import sockets
from crail.net.rdma import library, locking
from crail.net.rdma.connection import EventChannel
from crail.net.rdma.discovery import Host
from crail.net.rdma.settings import GroupSettings
from crail.net.rdma.verbs import Device
from crail.rpc.channel import SocketChannel, shake_hands
from crail.rpc.policy import TransportPolicy
from crail.wire import cluster as calls
from crail.wire.addresses import parse_address
from crail.wire.blocks import Copy
from crail.wire.errors import describe
from crail.wire.handshake import expect
from crail.wire.quantities import format_size
from crail.wire.records import Peer
from crail.wire.status import NameNodeStatus

# A "note" reports something that this host or cluster lacks, but may not need.
State = Literal["ok", "note", "failed"]

_LONGEST_CHECK = 10.0
_CLIENT_LOCKED_BYTES = 8 << 20
_REMEDIES = {
    "tcp": "check that it runs, and that no firewall or NetworkPolicy blocks that port",
    "shm": "check that it runs",
    "rdma": "check that it runs, and that both hosts are on one RDMA network (try `rping`)",
}


class Finding(NamedTuple):
    check: str
    state: State
    detail: str


def examine(timeout: float = _LONGEST_CHECK) -> Iterator[Finding]:
    timeout = min(timeout, _LONGEST_CHECK)
    yield (transport := _run_check("transport", "failed", chosen_transport))
    wanted = transport.detail if transport.state == "ok" else "auto"
    cluster, access, peers = _check_namenode(timeout)
    rdma_matters = (
        any(peer.contact.rdma for peer in peers)
        or wanted == "rdma"
        or "CRAIL_RDMA_RESOURCE" in os.environ
    )
    yield from _check_host(Host(status_seconds=timeout), "failed" if rdma_matters else "note")
    yield from cluster
    if access:
        for peer in peers:
            yield from _check_datanode(peer, access, wanted)


def _run_check(check: str, on_error: State, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", probe())
    except OSError as error:
        return Finding(check, on_error, describe(error))
    except ValueError as error:
        return Finding(check, "failed", describe(error))


def _check_host(host: Host, on_error: State) -> Iterator[Finding]:
    yield (pyverbs := _run_check("pyverbs", on_error, _pyverbs))
    # Each of these needs the one before it.
    steps: dict[str, Callable[[], str]] = {
        "devices": lambda: ", ".join(host.devices()),
        "port state": lambda: ", ".join(f"{port} is ACTIVE" for port in host.active_ports()),
        "GID": lambda: ", ".join(map(str, host.gids())),
    }
    if pyverbs.state == "ok":
        steps["device access"] = lambda: _open_devices(host)
    for check, probe in steps.items():
        yield (finding := _run_check(check, on_error, probe))
        if finding.state != "ok":
            break
    yield _run_check("RDMA settings", "failed", _settings)
    yield _run_check("lock limit", on_error, _lock_limit)
    yield _run_check("huge pages", "note", _huge_pages)


def _pyverbs() -> str:
    library.pyverbs()
    return "it imports, and its layout is known"


def _open_devices(host: Host) -> str:
    EventChannel().close()
    names = sorted({gid.device for gid in host.gids()})
    for name in names:
        Device(name).close()
    return f"rdma_cm and {', '.join(names)} open"


def _settings() -> str:
    settings = GroupSettings.from_environment()
    return ", ".join(f"{name}={value}" for name, value in vars(settings).items() if value)


def _lock_limit() -> str:
    limit = locking.limit()
    if limit is None:
        return "none"
    if limit < _CLIENT_LOCKED_BYTES:
        need = f"an RDMA client wants {format_size(_CLIENT_LOCKED_BYTES)}"
        raise OSError(errno.ENOMEM, f"{need}, and {locking.advice()}")
    return f"{format_size(limit)}: enough for a client; an RDMA DataNode needs twice its arena"


def _huge_pages() -> str:
    counts = dict(re.findall(r"^(Huge\w+):\s*(\d+)", Path("/proc/meminfo").read_text(), re.M))
    free = int(counts.get("HugePages_Free", 0)) * int(counts.get("Hugepagesize", 0)) << 10
    if not free:
        remedy = "reserve some with `sysctl vm.nr_hugepages=N`"
        raise OSError(errno.ENOMEM, f"none is free; for an arena on huge pages, {remedy}")
    return f"{format_size(free)} free"


def _check_namenode(timeout: float) -> tuple[list[Finding], Access | None, tuple[Peer, ...]]:
    try:
        settings = resolve(None, None, "tcp", None, timeout)
        with contextlib.closing(ClientSession(settings)) as session:
            greeting = session.namenode.connect()
            status = session.namenode.call(calls.status)
            drained = {member.id for member in status.datanodes if member.state == "drained"}
            peers = tuple(p for p in session.namenode.call(calls.peers) if p.id not in drained)
    except (OSError, ValueError) as error:
        check = "token" if isinstance(error, PermissionError) else "NameNode"
        return [Finding(check, "failed", describe(error))], None, ()

    def over_rdma() -> str:
        with contextlib.closing(ClientSession(settings._replace(transport="rdma"))) as session:
            return f"answers at {session.namenode.connect().rdma}"

    findings = [
        Finding("token", "ok", f"cluster {greeting.cluster} accepts it"),
        Finding("NameNode tcp", "ok", f"answers at {settings.address}"),
        _encryption(status.without_tls),
    ]
    if greeting.rdma:
        findings.append(_run_check("NameNode rdma", "failed", over_rdma))
    access = Access(settings.token, greeting.cluster, timeout)
    if len(status.namenodes) > 1:
        findings += (_check_member(member, access) for member in status.namenodes)
    if not peers:
        findings.append(Finding("DataNodes", "failed", "none has joined; start one"))
    return findings, access, peers


def _encryption(without_tls: tuple[str, ...]) -> Finding:
    if without_tls:
        remedy = "to encrypt, remove --no-tls or `tls: false`"
        return Finding("encryption", "note", f"TLS is off on {', '.join(without_tls)}; {remedy}")
    return Finding("encryption", "ok", "TLS 1.3 on TCP between hosts; RDMA is never encrypted")


def _check_member(member: NameNodeStatus, access: Access) -> Finding:
    """After a failover, this host must be able to reach whichever NameNode then leads."""
    check = f"NameNode {member.name}"
    if member.role == "away":
        remedy = "start it again and look at its log, or `crail forget` it"
        return Finding(check, "failed", f"the leader does not hear from it; {remedy}")
    try:
        connection = sockets.connect(parse_address(member.address), access.timeout)
        with contextlib.closing(SocketChannel(connection)) as channel:
            expect(shake_hands(channel, access.token), "NameNode", access.cluster)
    except OSError as error:
        return Finding(check, "failed", f"{member.address}: {describe(error)}; {_REMEDIES['tcp']}")
    return Finding(check, "ok", f"{member.role}, answers at {member.address}")


def _check_datanode(peer: Peer, access: Access, wanted: str) -> Iterator[Finding]:
    name, contact = f"DataNode {peer.id}", peer.contact
    if not peer.online:
        remedy = f"start it again on {peer.location}, and look at its log"
        yield Finding(name, "failed", f"the NameNode does not hear from it; {remedy}")
        return
    places = {"tcp": contact.address, "shm": contact.socket, "rdma": contact.rdma}
    for transport in TRANSPORTS:
        check, place = f"{name} {transport}", places[transport]
        try:
            with contextlib.closing(EndpointGroup(TransportPolicy(transport), access)) as group:
                # This tests the route, so any byte of the arena will do, whatever its stamp.
                group.endpoint(peer).read(Copy(0, 1, ((0, 1),)), 0, memoryview(bytearray(1)))
            yield Finding(check, "ok", f"read from {place}")
        except Unavailable as error:
            is_offered = bool(place) and transport != "shm"
            cause = describe(error).partition(": ")[2]
            yield Finding(check, "failed" if is_offered or transport == wanted else "note", cause)
        except (OSError, ValueError) as error:
            yield Finding(check, "failed", f"{place}: {describe(error)}; {_REMEDIES[transport]}")
