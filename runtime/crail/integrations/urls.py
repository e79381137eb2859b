"""URLs of files in the store: `crail:///path`, or `crail://host:port/path`."""

import contextlib
import os
import re

from crail.wire.addresses import parse_url

# Path libraries squeeze the slashes of crail:///path into one.
_URL = re.compile(r"crail:(?://([^/]*))?(/.*|)", re.IGNORECASE | re.DOTALL)


def is_url(text: str) -> bool:
    return text[:7].lower() == "crail:/"


def split_url(text: str) -> tuple[str | None, str]:
    """The cluster that a URL or bare path names, if it names one, and the path.

    Nothing is unquoted: `%`, `#` and `?` belong to the name. A host needs its port, since a
    forgotten slash must not turn a directory into a host.
    """
    match = _URL.fullmatch(text) if is_url(text) else None
    if match is None:
        return None, text
    host, path = match[1], match[2]
    if not host:
        return None, path or "/"
    if not re.search(r":[0-9]+$", host) and not _is_default(host):
        raise ValueError(
            f"{text!r} has two slashes, which makes {host!r} a host; write "
            f"crail:///{host}{path} for a path, or crail://HOST:PORT/path to name a cluster"
        )
    return parse_url(host).url, path or "/"


def _is_default(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return parse_url(host) == parse_url(os.environ.get("CRAIL_URL", ""))
    return False
