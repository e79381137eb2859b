"""Helpers that read Kubernetes objects in their JSON form."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from crail_operator.api.names import Kind, Manifest


class Ref(NamedTuple):
    kind: Kind
    namespace: str  # Empty for a kind that has none.
    name: str

    @classmethod
    def to(cls, manifest: Manifest) -> "Ref":
        metadata = manifest["metadata"]
        return cls(Kind[manifest["kind"]], metadata.get("namespace", ""), metadata["name"])

    def __str__(self) -> str:
        return f"{self.kind.name} {self.name}"


def dig(manifest: Manifest | None, *path: str) -> Any:
    """The value at `path`, or None where any step is missing."""
    found: Any = manifest
    for step in path:
        if found is None:
            return None
        found = found.get(step)
    return found


def annotation(manifest: Manifest | None, key: str) -> str:
    return str(dig(manifest, "metadata", "annotations", key) or "")


def condition(manifest: Manifest | None, name: str) -> Manifest:
    conditions = dig(manifest, "status", "conditions") or ()
    return next((entry for entry in conditions if entry["type"] == name), {})


def is_deleting(manifest: Manifest | None) -> bool:
    return dig(manifest, "metadata", "deletionTimestamp") is not None


def controller_uid(manifest: Manifest) -> str | None:
    owners = manifest["metadata"].get("ownerReferences", ())
    return next((str(owner["uid"]) for owner in owners if owner.get("controller")), None)


def parse_time(text: str | None) -> float:
    return datetime.fromisoformat(text).timestamp() if text else 0.0


def format_time(seconds: float, precision: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat("T", precision).replace("+00:00", "Z")
