"""A strategic merge, as `kubectl patch` does it, for pods."""

from typing import Any

from crail_operator.api.names import Manifest

# Lists that merge item by item, and the field that identifies an item. Others are replaced.
_MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "hostAliases": "ip",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
    "volumes": "name",
}


def merge(base: Manifest, patch: Manifest, path: str = "podTemplate") -> Manifest:
    """`base` with `patch` laid over it. Neither is changed."""
    merged = {} if patch.get("$patch") == "replace" else dict(base)
    for key, value in patch.items():
        old, where = merged.get(key), f"{path}.{key}"
        if key == "$patch":
            continue
        if value is None or (isinstance(value, dict) and value.get("$patch") == "delete"):
            merged.pop(key, None)
        elif isinstance(old, dict | list) and type(value) is not type(old):
            raise ValueError(f"{where} must be a {'map' if isinstance(old, dict) else 'list'}")
        elif isinstance(value, dict):
            merged[key] = merge(old if isinstance(old, dict) else {}, value, where)
        elif isinstance(value, list) and key in _MERGE_KEYS:
            merged[key] = _merge_items(old or [], value, _MERGE_KEYS[key], where)
        else:
            merged[key] = value
    return merged


def _merge_items(base: list[Manifest], patch: list[Any], key: str, path: str) -> list[Manifest]:
    items = {item[key]: item for item in base}
    for item in patch:
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise ValueError(f"each item of {path} needs a {key}")
        if item.get("$patch") == "delete":
            items.pop(item[key], None)
        else:
            items[item[key]] = merge(items.get(item[key], {}), item, f"{path}[{item[key]}]")
    return list(items.values())
