"""Paths in the store. Names are compared whole and exactly, as UTF-8."""

import errno
import os
import re
import typing

from crail.wire import limits
from crail.wire.errors import path_error

PathLike = str | os.PathLike[str]

# Path libraries squeeze the slashes of crail:///path into one.
URL_START = re.compile(r"crail:/|[a-z][a-z0-9+.-]*://", re.IGNORECASE | re.ASCII)


def normalize(path: PathLike) -> str:
    """The one spelling of a path: from the root, without `.`, `..` or empty names."""
    text = path if type(path) is str else _text(path)
    if not text.isascii() or len(text) > limits.PATH_BYTES:
        _check_encoding(text)
    if text[:1] == "/" and text[-1] != "/" and "//" not in text and "/." not in text:
        return text
    if URL_START.match(text):
        raise ValueError(f"{text!r} is a URL; pass the path alone, as in /dir/file")
    if not text:
        raise ValueError("the path is empty; the root is /")
    names: list[str] = []
    for name in text.split("/"):
        if name == "..":
            if not names:
                raise ValueError(f"{text!r} leads out of the store's root")
            names.pop()
        elif name not in ("", "."):
            names.append(name)
    return "/" + "/".join(names)


def are_normal(paths: list[PathLike]) -> bool:
    """True only if `normalize` would return each as it is. It is quicker than asking for each."""
    if set(map(type, paths)) != {str}:
        return False
    texts = typing.cast(list[str], paths)
    joined = "\0".join(["", *texts, ""])
    return (
        joined.isascii()
        and joined.count("\0/") == len(texts) == joined.count("\0") - 1
        and not ("/\0" in joined or "//" in joined or "/." in joined)
        and (len(joined) <= limits.PATH_BYTES or max(map(len, texts)) <= limits.PATH_BYTES)
    )


def names_of(path: str) -> list[str]:
    """The names in a normal path that is about to be made. Raises if it may not be."""
    root, *names = path.split("/")
    if path == "/":
        return []
    if root or "" in names or "." in names or ".." in names or not names:
        raise ValueError(f"{path!r} is not a path in its normal form")
    if "\0" in path:
        raise ValueError(f"{path!r} holds a NUL character")
    # A character takes up to four bytes, so shorter paths cannot break a limit.
    if len(path) * 4 > limits.NAME_BYTES:
        _check_encoding(path)
        if len(names) > limits.PATH_DEPTH:
            raise _too_long(path, f"a path may be {limits.PATH_DEPTH} names deep")
        if any(len(name.encode()) > limits.NAME_BYTES for name in names):
            raise _too_long(path, f"a name may have {limits.NAME_BYTES} bytes")
    return names


def join(directory: str, name: str) -> str:
    return f"{directory.rstrip('/')}/{name}"


def _text(path: PathLike) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"a path is a str, not {type(text).__name__}")
    return str.__str__(text)


def _check_encoding(path: str) -> None:
    try:
        size = len(path.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{path!r} is not UTF-8, which names in the store must be") from None
    if size > limits.PATH_BYTES:
        raise _too_long(path, f"a path may have {limits.PATH_BYTES} bytes")


def _too_long(path: str, limit: str) -> OSError:
    return path_error(errno.ENAMETOOLONG, path[:60] + "...", f"File name too long: {limit}")
