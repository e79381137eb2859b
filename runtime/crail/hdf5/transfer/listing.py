"""What `crail h5 ls` and `crail h5 log` show."""

from collections.abc import Iterator
from typing import Any

from crail.client.blocking.client import Client
from crail.hdf5.api.file import File
from crail.hdf5.api.handles import ObjectID
from crail.hdf5.api.values import codecs
from crail.hdf5.container.directory import ContainerDirectory
from crail.wire.paths import PathLike


def members(file: File) -> Iterator[dict[str, Any]]:
    view = file.id.session.workspace.pending
    for path, link, _ in view.walk(file.id.oid):
        member: dict[str, Any] = {"path": _text(b"/" + path), "kind": link.kind}
        if link.kind == "hard":
            properties = view.header(link.target).properties
            member["kind"] = properties.kind
            if properties.kind == "dataset":
                member["shape"] = ObjectID.open(file.id.session, link.target).shape
            if properties.kind != "group":
                member["dtype"] = _type_name(codecs.for_description(properties.type))
        else:
            member["target"] = _text(link.target)
            if link.kind == "external":
                member["file"] = _text(link.file)
        yield member


def versions(client: Client, path: PathLike) -> list[dict[str, Any]]:
    directory = ContainerDirectory(client, path)
    _, head = directory.read_head()
    entries: dict[int, dict[str, Any]] = {}

    def entry(number: int, time: float) -> dict[str, Any]:
        blank: dict[str, Any] = {"state": "collected", "changes": None, "by": "", "snapshots": []}
        return entries.setdefault(number, {"version": number, "time": time, **blank})

    for number, time, changes, label in head.log:
        entry(number, time).update(changes=changes, by=label)
    for version in head.open_versions():
        entry(version.number, version.time)["state"] = "open"
    for name, version in directory.snapshots(head):
        entry(version.number, version.time)["snapshots"].append(name)
        entries[version.number]["state"] = "named"
    entries[head.newest.number]["state"] = "newest"
    return [entries[number] for number in sorted(entries, reverse=True)]


def _type_name(codec: codecs.Codec) -> str:
    try:
        if codec.dtype.kind != "O":
            return str(codec.dtype)
    except (TypeError, ValueError):
        pass  # numpy has no such type.
    return type(codec.kind).__name__.lower()


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
