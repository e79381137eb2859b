"""URLs of files in the store: `crail:///path`, or `crail://host:port/path`."""

import contextlib
import ipaddress
import os
import re
from typing import NamedTuple

from crail.wire.addresses import SCHEME, Address, parse_url
from crail.wire.paths import normalize

# crail:/path is accepted too, because pathlib collapses the slashes of crail:///path.
_URL = re.compile(r"crail:(?://([^/]*))?(/.*|)", re.IGNORECASE | re.DOTALL)
_HOST_AND_PORT = re.compile(r"(?:\[[^/]*:[^/]*]|[\w.-]+):[0-9]+(?=/|\Z)")


class FilePath(NamedTuple):
    """A path as fsspec's callers hold it: `/dir/file`, or `host:port/dir/file`.

    Libraries strip a URL and put `crail://` back in front, so a cluster that was named must stay in
    the path, as a bucket does in one of S3.
    """

    host: str
    path: str

    def __str__(self) -> str:
        return self.host + self.path.rstrip("/") if self.host else self.path

    def name_of(self, path: str) -> str:
        """Another path of the same cluster, in the same form."""
        return str(FilePath(self.host, path)) if self.host else path


def parse_file_path(text: str) -> FilePath:
    if text.startswith("/"):
        return FilePath("", normalize(text))
    if _HOST_AND_PORT.match(text):
        text = SCHEME + text
    elif top := top_directory(text):
        text = f"/{top}{text[len(SCHEME) + len(top) :]}"
    url, path = split_url(text)
    return FilePath(expand_ipv6(url).removeprefix(SCHEME) if url else "", normalize(path or "/"))


def top_directory(text: str) -> str | None:
    """`dir`, if `text` is `crail://dir/file`. Libraries make that of `crail:///dir/file`."""
    match = _URL.fullmatch(text) if is_url(text) else None
    name = match and match[1]
    is_cut_address = name and name.startswith("[") and "]" not in name
    return name if name and not is_cut_address and not _is_host(name) else None


def is_url(text: str) -> bool:
    return text[:7].lower() == "crail:/"


def split_url(text: str) -> tuple[str | None, str]:
    """Splits a URL or bare path into the cluster's URL, or None if it names none, and the path.

    Nothing is unquoted: `%`, `#` and `?` belong to the name. A host needs its port, or IPv6's
    brackets, since a forgotten slash must not turn a directory into a host.
    """
    match = _URL.fullmatch(text) if is_url(text) else None
    if match is None:
        return None, text
    host, path = match[1], match[2]
    if not host:
        return None, path or "/"
    if host.startswith("[") and "]" not in host:
        raise ValueError(
            f"{text!r} ends inside an IPv6 address; fsspec cuts a URL at '::', so write the "
            "address with all its zeros, or pass it as the option `url`"
        )
    if not _is_host(host):
        raise ValueError(
            f"{text!r} has two slashes, which makes {host!r} a host; write "
            f"crail:///{host}{path} for a path, or crail://HOST:PORT/path to name a cluster"
        )
    return parse_url(host).url, path or "/"


def expand_ipv6(url: str) -> str:
    """Writes out the zeros of an IPv6 address, because fsspec splits URLs at `::`."""
    host, port = parse_url(url)
    address, percent, zone = host.partition("%")
    full = ipaddress.ip_address(address).exploded + percent + zone if ":" in host else host
    return Address(full, port).url


def require_cluster(text: str, url: str) -> None:
    """Raises if `text` is a URL of another cluster than the one at `url`."""
    if (named := split_url(text)[0]) not in (None, url):
        raise ValueError(f"{text!r} is in the cluster {named}, but this connection is to {url}")


def _is_host(host: str) -> bool:
    if re.search(r":[0-9]+$|^\[.*:.*]$", host):
        return True
    with contextlib.suppress(ValueError):
        return parse_url(host) == parse_url(os.environ.get("CRAIL_URL", ""))
    return False
