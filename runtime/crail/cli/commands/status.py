from typing import TYPE_CHECKING

import click

from crail.cli import store
from crail.cli.options import json_option
from crail.cli.output import counted, on_terminal, print_json, print_table, printable
from crail.wire.quantities import format_size

if TYPE_CHECKING:
    from crail.wire.status import BackingStatus, MemberStatus, NameNodeStatus

_HEADINGS = "ID", "NAME", "STATE", "LOCATION", "TIER", "TRANSPORTS", "USED", "CAPACITY", "FILL"
_BAR = 10
_MOST_NAMED = 4
# These are listed so that a new field on the wire does not become a `--json` key by accident.
_CLUSTER_KEYS = (
    "cluster_id",
    "files",
    "under_replicated",
    "missing",
    "objectservers",
    "evictable",
    "evictions",
)
_SPACE_KEYS = "used", "cached", "capacity"
_MEMBER_KEYS = "id", "name", "state", "location", "rack", "tier", "transports", *_SPACE_KEYS
_NAMENODE_KEYS = "name", "address", "role"
_BACKING_KEYS = (
    *("path", "url", "write_back", "state", "servers", "error", "preloaded"),
    *("files", "size", "resident_files", "resident", "refused", "refused_keys"),
    *("dirty_files", "dirty", "deletions", "dirty_seconds", "conflicts", "conflict_keys"),
    *("hits", "misses", "fetched", "evictions"),
)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the cluster's members and health."""
    with store.admin() as admin:
        found = admin.status()
    if as_json:
        datanodes = [
            {key: getattr(member, key) for key in _MEMBER_KEYS} | {"state": member.shown_state}
            for member in found.datanodes
        ]
        namenodes = [{key: getattr(m, key) for key in _NAMENODE_KEYS} for m in found.namenodes]
        cluster = {key: getattr(found, key) for key in _CLUSTER_KEYS} | {
            "tls": not found.without_tls
        }
        backings = [{key: getattr(each, key) for key in _BACKING_KEYS} for each in found.backings]
        print_json(cluster | {"namenodes": namenodes, "datanodes": datanodes, "backings": backings})
        return
    live = [member for member in found.datanodes if member.shown_state == "live"]
    used, capacity = sum(m.used for m in live), sum(m.capacity for m in live)
    click.echo(
        f"cluster {found.cluster_id}: {counted(found.files, 'file')}, {format_size(used)} of "
        f"{format_size(capacity)} used on {counted(len(live), 'live DataNode')}"
    )
    click.secho(
        f"{counted(found.under_replicated, 'block')} short of copies, {found.missing} missing",
        fg="red" if found.missing else "yellow" if found.under_replicated else "green",
    )
    if found.without_tls:
        who = _first_few(found.without_tls)
        click.secho(printable(f"traffic is not encrypted: TLS is off on {who}"), fg="yellow")
    else:
        over_rdma = any("rdma" in member.transports for member in found.datanodes)
        click.echo(f"traffic between hosts is encrypted{', except over RDMA' * over_rdma}")
    states = [member.shown_state for member in found.datanodes]
    if joining := states.count("joining"):
        who = counted(joining, "DataNode")
        click.secho(f"the NameNode has just started, and waits for {who} to join", fg="yellow")
    if failing := states.count("failing"):
        who = counted(failing, "DataNode")
        click.secho(f"writes fail on the disk of {who}: see `crail drain`", fg="red")
    if len(found.namenodes) > 1:
        _print_namenodes(found.namenodes)
    if found.evictable:
        gone = counted(found.evictions, "eviction")
        click.echo(printable(f"evictable: {_first_few(found.evictable)} ({gone})"))
    if found.objectservers:
        click.echo(printable(f"ObjectServers: {', '.join(found.objectservers)}"))
    for backing in found.backings:
        _print_backing(backing)
    if found.datanodes:
        members = sorted(found.datanodes, key=lambda m: (m.tier, len(m.name), m.name))
        print_table([_HEADINGS, *map(_row, members)])


def _first_few(names: tuple[str, ...]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _print_namenodes(members: "tuple[NameNodeStatus, ...]") -> None:
    if all(member.role != "standby" for member in members):
        click.secho("no standby is in sync, so none can take over from the leader", fg="yellow")
    for name, address, role in sorted(members):
        who = address if name == address else f"{name} at {address}"
        click.echo(printable(f"NameNode {who}: {role}"))


def _print_backing(backing: "BackingStatus") -> None:
    facts = [
        counted(backing.files, "file") + " so far" * (backing.state == "listing"),
        f"{format_size(backing.resident)} of {format_size(backing.size)} resident",
        "write-back" if backing.write_back else "read-only",
        "being detached"
        if backing.state == "detaching"
        else counted(len(backing.servers), "server"),
    ]
    if backing.dirty_files:
        facts.append(f"{counted(backing.dirty_files, 'file')} dirty ({format_size(backing.dirty)})")
    if backing.deletions:
        facts.append(f"{counted(backing.deletions, 'object')} to delete")
    if backing.preloaded is not None:
        facts.append(f"{int(100 * backing.preloaded)}% preloaded")
    click.echo(printable(f"{backing.path} is backed by {backing.url}: {', '.join(facts)}"))
    if backing.error:
        click.secho(printable(f"  {backing.error}"), fg="red")
    if backing.conflicts:
        remedy = "see `crail persist --help`"
        click.secho(f"  {counted(backing.conflicts, 'conflict')}; {remedy}:", fg="red")
        for key, reason in backing.conflict_keys:
            click.echo(printable(f"    {key}: {reason}"))
    if backing.refused:
        click.secho(f"  no file stands for {counted(backing.refused, 'key')}:", fg="yellow")
        for key, reason in backing.refused_keys:
            click.echo(printable(f"    {key}: {reason}"))


def _row(member: "MemberStatus") -> tuple[object, ...]:
    share = member.used / member.capacity
    bar = ("█" * round(share * _BAR)).ljust(_BAR, "░") + " " if on_terminal() else ""
    return (
        member.id,
        member.name or "-",
        member.shown_state,
        member.location,
        member.tier,
        ",".join(member.transports) or "-",
        format_size(member.used),
        format_size(member.capacity),
        f"{bar}{share:.0%}",
    )
