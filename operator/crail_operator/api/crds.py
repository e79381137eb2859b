"""The CustomResourceDefinitions, made from the models."""

from pydantic import BaseModel

from crail_operator.api.fields import DNS_LABEL, MAX_CLUSTER_NAME, rules
from crail_operator.api.names import GROUP, VERSION, Kind, Manifest
from crail_operator.api.resource import SPECS
from crail_operator.api.specs import CrailNodeSpec
from crail_operator.api.statuses import (
    BackingStatus,
    CrailNodeStatus,
    DataNodeStatus,
    NameNodeStatus,
    ResourceStatus,
)

_READY = '.status.conditions[?(@.type=="Ready")]'
_DEGRADED = '.status.conditions[?(@.type=="Degraded")]'
_STATUSES: dict[Kind, type[ResourceStatus]] = {
    Kind.NameNode: NameNodeStatus,
    Kind.DataNode: DataNodeStatus,
    Kind.Backing: BackingStatus,
}
_UPGRADED = '.status.conditions[?(@.type=="Upgraded")]'
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


def definitions() -> list[Manifest]:
    dependent = [
        _column("Cluster", ".spec.nameNode"),
        _column("Wanted", ".spec.replicas", "integer"),
        _column("Serving", ".status.readyReplicas", "integer"),
    ]
    space = [_column("Used", ".status.used"), _column("Free", ".status.free")]
    return [
        _member_definition(
            Kind.NameNode,
            "A Crail cluster: the server of names, block maps and small values that others join.",
            [
                _column("Degraded", f"{_DEGRADED}.status"),
                _column("Leader", ".status.leader"),
                _column("In-Sync", ".status.inSync", "integer"),
                *space,
                _column("Upgrade", f"{_UPGRADED}.reason") | {"priority": 1},
                _column("URL", ".status.url"),
            ],
        ),
        _member_definition(
            Kind.DataNode,
            "A set of servers that hold a Crail cluster's bytes.",
            [
                *dependent,
                _column("Medium", ".spec.medium"),
                _column("Capacity", ".spec.capacity"),
                *space,
            ],
        ),
        _member_definition(
            Kind.ObjectServer, "A set of servers of the HDF5 files in a Crail cluster.", dependent
        ),
        _member_definition(
            Kind.Backing,
            "A set of servers that make a bucket appear as a directory of a Crail cluster.",
            [
                _column("Degraded", f"{_DEGRADED}.status"),
                *(column | {"priority": 1} for column in dependent),
                _column("Path", ".spec.path"),
                _column("URL", ".spec.url"),
                _column("Size", ".status.size"),
                _column("Resident", ".status.resident"),
                _column("Preloaded", ".status.preloaded"),
                _column("Dirty", ".status.dirtyFiles", "integer"),
                _column("Conflicts", ".status.conflictingFiles", "integer"),
            ],
        ),
        _definition(
            Kind.CrailNode,
            "Cluster",
            _schema(
                "A Node's resources and slots, as the operator accounts for them.",
                CrailNodeSpec,
                CrailNodeStatus,
            ),
            [
                _column("Alive", ".status.alive", "boolean"),
                _column("Rack", ".status.rack"),
                _column("Slots", ".status.summary.slots"),
                _column("CPU-Free", ".status.summary.cpuFree"),
                _column("Memory-Free", ".status.summary.memoryFree"),
                _column("RDMA-Free", ".status.summary.rdmaFree"),
            ],
            {},
        ),
    ]


def _member_definition(kind: Kind, description: str, columns: list[Manifest]) -> Manifest:
    is_cluster = kind is Kind.NameNode
    longest = MAX_CLUSTER_NAME if is_cluster else 63
    name_rules = [
        (
            f"size(self.metadata.name) <= {longest}",
            f"the name may have at most {longest} characters",
        )
    ]
    if is_cluster:
        why = "the name must start with a letter and hold only a-z, 0-9 and -, as a Service's does"
        name_rules.append((f"self.metadata.name.matches('{DNS_LABEL}')", why))
    schema = _schema(description, SPECS[kind], _STATUSES.get(kind, ResourceStatus))
    columns = [
        _column("Ready", f"{_READY}.status"),
        _column("Status", f"{_READY}.reason"),
        *columns,
        _column("Message", f"{_READY}.message") | {"priority": 1},
    ]
    return _definition(kind, "Namespaced", schema | rules(*name_rules), columns, {"scale": _SCALE})


def _definition(
    kind: Kind, scope: str, schema: Manifest, columns: list[Manifest], subresources: Manifest
) -> Manifest:
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "additionalPrinterColumns": [
            *columns,
            _column("Age", ".metadata.creationTimestamp", "date"),
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "names": {
                "kind": kind.name,
                "listKind": f"{kind.name}List",
                "plural": kind.plural,
                "singular": kind.name.lower(),
                # A category ignores -n for a kind that has no namespace, even in `delete --all`.
                **({"categories": ["crail"]} if scope == "Namespaced" else {}),
            },
            "scope": scope,
            "versions": [version],
        },
    }


def _column(name: str, path: str, json_type: str = "string") -> Manifest:
    return {"name": name, "type": json_type, "jsonPath": path}


def _schema(description: str, spec: type[BaseModel], status: type[BaseModel]) -> Manifest:
    wanted = _structural(spec.model_json_schema())
    optional = "required" not in wanted
    return {
        "description": description,
        "type": "object",
        **({} if optional else {"required": ["spec"]}),
        "properties": {
            "spec": {"description": "What is wanted."}
            | wanted
            | ({"default": {}} if optional else {}),
            "status": {"description": "What the operator last saw."}
            | _structural(status.model_json_schema()),
        },
    }


def _structural(schema: Manifest, shared: Manifest | None = None) -> Manifest:
    """Converts pydantic's JSON Schema to a structural one: no references, nulls or titles."""
    shared = schema.get("$defs", shared)
    flat = {key: value for key, value in schema.items() if value is not None}
    if "anyOf" in flat:
        (present,) = (choice for choice in flat.pop("anyOf") if choice != {"type": "null"})
        return _structural(present | flat, shared)
    if "$ref" in flat and shared:
        name = flat.pop("$ref").rpartition("/")[2]
        return _structural(shared[name] | flat, shared)
    flat.pop("title", None)
    flat.pop("$defs", None)
    for key in flat.keys() & {"items", "additionalProperties"}:
        flat[key] = _structural(flat[key], shared)
    for name, field in flat.get("properties", {}).items():
        converted = _structural(field, shared)
        # Kubernetes skips a rule against change while the field is absent, so give it a default.
        if name == "storage":
            converted["default"] = {}
        flat["properties"] = flat["properties"] | {name: converted}
    return dict(sorted(flat.items(), key=lambda item: (item[0] == "properties", item[0])))
