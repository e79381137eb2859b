"""Field types, each with the rules by which the API server refuses a bad value."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

from crail.wire import limits
from crail.wire.paths import normalize
from crail.wire.quantities import parse_quantity
from crail.wire.urls import clean_url
from crail_operator.api.names import Manifest

DNS_LABEL = "^[a-z]([-a-z0-9]*[a-z0-9])?$"
DNS_NAME = "[a-z0-9]([-a-z0-9.]*[a-z0-9])?"
MAX_CLUSTER_NAME = 63 - len("-namenode")  # Its Service's name is one DNS label.

_QUANTITY = r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$"
_INT_OR_STRING: Manifest = {"x-kubernetes-int-or-string": True, "maxLength": 32}


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, frozen=True, use_attribute_docstrings=True)


def rules(*pairs: tuple[str, str]) -> Manifest:
    """Schema entries for CEL rules, each with the message that a user sees when it fails."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": text} for rule, text in pairs]}


def immutable(remedy: str) -> Any:
    return Field(json_schema_extra=rules(("self == oldSelf", f"cannot be changed: {remedy}")))


def unchanged(field: str) -> str:
    """A CEL rule that forbids changing, setting or unsetting an optional field."""
    return (
        f"has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field}"
        f" : !has(oldSelf.{field})"
    )


def size_schema(least: str, most: str, *more: tuple[str, str]) -> WithJsonSchema:
    return WithJsonSchema(_INT_OR_STRING | rules(*_size_rules("self", least, most, *more)))


def _size_rules(field: str, least: str, most: str, *more: tuple[str, str]) -> list[tuple[str, str]]:
    text = f"string({field})"
    small = f"quantity({text}).isLessThan(quantity('{least}'))"
    checks = [
        (
            f"!({text}.endsWith('m') && {small})",
            "m means a thousandth of a byte: did you mean Mi, as in 512Mi?",
        ),
        (
            f"!{small} && !quantity({text}).isGreaterThan(quantity('{most}'))",
            f"must be from {least} to {most}; a bare number is bytes",
        ),
        *more,
    ]
    spelling = "must be a Kubernetes quantity, such as 512Mi, 4Gi or 4G (not 4GiB or 4g)"
    return [
        (f"isQuantity({text})", spelling),
        *((f"!isQuantity({text}) || {rule}", message) for rule, message in checks),
    ]


def _memory_rules() -> Manifest:
    """Rules that refuse `memory: 512m`, which Kubernetes itself accepts as half a byte."""
    none = "!('memory' in self) || string(self['memory']) == '0'"
    checks = _size_rules("self['memory']", "1Mi", "1Pi")
    return rules(*((f"{none} || {rule}", f"memory: {message}") for rule, message in checks))


def byte_quantity(size: int) -> str:
    """Writes `size` exactly, in the largest binary unit that divides it."""
    unit = ""
    for larger in ("Ki", "Mi", "Gi", "Ti"):
        if not size or size % 1024:
            break
        size, unit = size // 1024, larger
    return f"{size}{unit}"


_PATH_RULES = rules(
    ("!self.contains('://')", "must be a directory in the store, such as /data, and not a URL"),
    ("self == self.trim()", "must not begin or end with a space"),
    ("!self.matches('(^|/)[.][.](/|$)')", "must not have .. in it"),
    ("!self.matches('^[/.]*$')", "must be a directory below the root, such as /data"),
)
_URL_RULES = rules(
    (
        "self.trim().matches('^[A-Za-z][A-Za-z0-9+.-]*://.')",
        "must be a URL, such as s3://BUCKET/PREFIX",
    )
)

StorePath = Annotated[
    str,
    Field(max_length=limits.PATH_BYTES // 4, json_schema_extra=_PATH_RULES),
    AfterValidator(normalize),
]
BucketUrl = Annotated[
    str, Field(max_length=2048, json_schema_extra=_URL_RULES), AfterValidator(clean_url)
]
ObjectName = Annotated[str, Field(pattern=f"^{DNS_NAME}$", max_length=253)]
Bytes = Annotated[int, BeforeValidator(lambda size: math.ceil(parse_quantity(size)))]
Quantity = Annotated[
    int | str, WithJsonSchema(_INT_OR_STRING | {"pattern": _QUANTITY, "minimum": 0})
]
ResourceList = Annotated[dict[str, Quantity], Field(json_schema_extra=_memory_rules())]
Opaque = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
