"""Checks the arguments of the client's methods, and turns them into the records of calls."""

import errno
import io
import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from crail.client.core.buffers import Buffer, readable_bytes, writable_bytes
from crail.wire import limits
from crail.wire.attrs import check_attrs_size
from crail.wire.errors import path_error
from crail.wire.framing import encode
from crail.wire.paths import PathLike, are_normal, names_of, normalize
from crail.wire.quantities import format_size, parse_size
from crail.wire.records import AttrChanges, Condition, Policy
from crail.wire.splits import SplitMode, SplitPlan

Attrs = Mapping[str, bytes | None]

_SPLIT_MODES = ("broadcast", "queue", "local")


class OpenMode(NamedTuple):
    action: str
    """One of "r", "w", "x" and "a"."""
    updating: bool
    is_text: bool

    @property
    def writes(self) -> bool:
        return self.action != "r" or self.updating

    @property
    def binary(self) -> str:
        return self.action + ("+b" if self.updating else "b")


# By their sorted letters, since Python's `open` takes those in any order.
_MODES = {
    "".join(sorted(action + kind)): OpenMode(action[0], "+" in action, kind != "b")
    for action in ("r", "w", "x", "a", "r+", "w+", "x+")
    for kind in ("", "t", "b")
}


def normalize_all(paths: Iterable[PathLike]) -> list[str]:
    if isinstance(paths, str | bytes):
        raise TypeError("pass a list of paths, not one path")
    listed: list[Any] = list(paths)
    return listed if are_normal(listed) else list(map(normalize, listed))


def normalize_one_or_all(paths: PathLike | Iterable[PathLike]) -> list[str]:
    return normalize_all([paths] if isinstance(paths, str | os.PathLike) else paths)


def files_to_put(files: Mapping[Any, Buffer]) -> dict[str, memoryview]:
    if not isinstance(files, Mapping):
        raise TypeError(f"put_many takes a mapping of paths to data, not {type(files).__name__}")
    return {normalize(path): readable_bytes(data) for path, data in files.items()}


def buffers_to_fill(buffers: Mapping[Any, Buffer]) -> tuple[list[str], list[memoryview]]:
    if not isinstance(buffers, Mapping):
        kind = type(buffers).__name__
        raise TypeError(f"get_many_into takes a mapping of paths to buffers, not {kind}")
    return normalize_all(buffers), list(map(writable_bytes, buffers.values()))


def open_mode(
    path: str, mode: str, policy: Policy | None, attrs: object, text_options: tuple[str | None, ...]
) -> OpenMode:
    parsed = _MODES.get("".join(sorted(mode))) if isinstance(mode, str) else None
    if parsed is None:
        modes = "'r', 'w', 'x', 'a', 'r+', 'w+' or 'x+', with a 'b' for bytes"
        raise ValueError(f"the mode is {modes}, not {mode!r}")
    if parsed.action == "r" and policy is not None:
        raise ValueError("tier, replication and ttl are for writing a new file, or appending")
    if attrs is not None and not parsed.writes:
        raise ValueError("attrs are for writing")
    if not parsed.is_text and text_options != (None,) * len(text_options):
        raise ValueError(f"encoding, errors and newline are for text, and {mode!r} is for bytes")
    if parsed.writes and not names_of(path):
        raise path_error(errno.EISDIR, path)
    return parsed


def seek_target(path: str, offset: int, whence: int, position: int, size: int) -> int:
    if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
        raise ValueError(f"whence is 0, 1 or 2, not {whence!r}")
    target = (0, position, size)[whence] + operator.index(offset)
    if target < 0:
        # This is both a ValueError and an OSError, which zipfile expects of a file that is short.
        cause = f"cannot seek to {target}, before the start"
        raise io.UnsupportedOperation(errno.EINVAL, cause, path)
    return target


def put_condition(path: str, replaces: int | None, attrs: Attrs | None) -> Condition:
    condition = Condition(replaces=None if replaces is None else whole_number("replaces", replaces))
    return condition if attrs is None else condition._replace(attrs=attr_changes(path, attrs))


def attr_changes(path: str, attrs: Attrs) -> AttrChanges:
    if not isinstance(attrs, Mapping):
        raise TypeError(f"attrs is a mapping of texts to bytes, not {type(attrs).__name__}")
    for key, value in attrs.items():
        if not isinstance(key, str) or not isinstance(value, bytes | bytearray | memoryview | None):
            kinds = f"{type(key).__name__} to {type(value).__name__}"
            raise TypeError(f"attrs maps str to bytes, or to None to remove one, not {kinds}")
        if not key or key != key.encode(errors="replace").decode():
            raise ValueError(f"a key of attrs is UTF-8 and not empty, unlike {key!r}")
    changes = tuple((str(k), None if v is None else bytes(v)) for k, v in attrs.items())
    check_attrs_size(path, changes)
    return changes


def write_policy(tier: int | None, replication: int | None, ttl: float | None) -> Policy | None:
    if tier is None and replication is None and ttl is None:
        return None
    if tier is not None:
        tier = whole_number("tier", tier, 0, limits.TIER)
    if replication is not None:
        replication = whole_number("replication", replication, 1, limits.REPLICATION)
    if ttl is not None and not (isinstance(ttl, numbers.Real) and 0 < ttl <= limits.TTL_SECONDS):
        raise ValueError(f"ttl is a positive number of seconds, up to 100 years, not {ttl!r}")
    return Policy(tier, replication, None if ttl is None else float(ttl))


def whole_number(name: str, value: int, lowest: int = 0, highest: int = (1 << 63) - 1) -> int:
    if not isinstance(value, numbers.Integral) or not lowest <= value <= highest:
        raise ValueError(f"{name} is a whole number from {lowest} to {highest}, not {value!r}")
    return int(value)


def split_plan(
    paths: list[str],
    size: int | str | None,
    mode: SplitMode,
    delimiter: bytes | None,
    lease: float,
    attempts: int,
    seed: int | None,
) -> SplitPlan:
    size = None if size is None else parse_size(size)
    if size is not None and not 0 < size <= limits.MAX_CAPACITY:
        most = format_size(limits.MAX_CAPACITY)
        raise ValueError(f"a split's size is from 1 byte to {most}, or None for whole files")
    if mode not in _SPLIT_MODES:
        raise ValueError(f"the mode is 'broadcast', 'queue' or 'local', not {mode!r}")
    if delimiter is not None:
        if not isinstance(delimiter, bytes):
            raise TypeError(f"the delimiter is bytes, such as b'\\n', not {delimiter!r}")
        if not 0 < len(delimiter) <= limits.DELIMITER_BYTES:
            raise ValueError(f"a delimiter has 1 to {limits.DELIMITER_BYTES} bytes")
    if not isinstance(lease, int | float) or not 0 < lease < math.inf:
        raise ValueError(f"the lease is a positive number of seconds, not {lease!r}")
    attempts = whole_number("attempts", attempts, lowest=1)
    seed = None if seed is None else whole_number("seed", seed)
    digest = xxhash.xxh3_128_digest(encode(paths))
    return SplitPlan(
        digest, size, mode, delimiter, float(lease), attempts, seed, knows_formats=True
    )


def checked_label(what: str, name: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= limits.LABEL_LENGTH:
        raise ValueError(f"{what} is a text of 1 to {limits.LABEL_LENGTH} characters, not {name!r}")
    return name
