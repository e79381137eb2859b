"""The Secrets, ConfigMaps and claims without which a pod cannot start.

The API server admits a pod whether they exist or not, so a dry run says nothing of them.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from crail_operator.api.fields import DNS_NAME
from crail_operator.api.names import Kind, Manifest
from crail_operator.api.objects import Ref, dig

# The fields by which a volume or a variable names an object.
_KINDS = {
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef"), Kind.Secret),
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), Kind.ConfigMap),
    "persistentVolumeClaim": Kind.PersistentVolumeClaim,
}


class Reference(NamedTuple):
    ref: Ref
    keys: list[str]

    def fault(self, get: Callable[[Ref], Manifest | None]) -> str:
        """Why the object will not do, or "" if it will."""
        # A volume may give any text as a name, which must not become part of a request's path.
        found = get(self.ref) if re.fullmatch(DNS_NAME, self.ref.name) else None
        if found is None:
            return f"it needs {self.ref}, which does not exist"
        present = {*(found.get("data") or ()), *(found.get("binaryData") or ())}
        if missing := [key for key in self.keys if key not in present]:
            return f"it needs the key {missing[0]} of {self.ref}, which has none of that name"
        return ""


def references_of(pod: Manifest) -> Iterator[Reference]:
    """The pod must have passed validation. Its own claim is left out, since that comes with it."""
    for holder in _holders(pod["spec"]):
        for field, kind in _KINDS.items():
            if (source := dig(holder, field)) and not source.get("optional"):
                name = source.get("name") or source.get("secretName") or source.get("claimName")
                keys = [each["key"] for each in source.get("items") or [source] if "key" in each]
                yield Reference(Ref(kind, pod["metadata"]["namespace"], name or ""), keys)


def _holders(spec: Manifest) -> Iterator[Manifest]:
    for volume in spec.get("volumes", ()):
        if volume["name"] != "data":
            yield volume
            yield from dig(volume, "projected", "sources") or ()
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        yield from container.get("envFrom", ())
        yield from (each.get("valueFrom", {}) for each in container.get("env", ()))
