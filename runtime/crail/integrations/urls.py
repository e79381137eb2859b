"""URLs of files in the store: `crail:///path`, or `crail://host:port[,host:port]/path`."""

import contextlib
import ipaddress
import os
import re
from typing import NamedTuple

from crail.wire.addresses import SCHEME, Address, ClusterAddress, parse_url
from crail.wire.paths import normalize

# crail:/path is accepted too, because pathlib collapses the slashes of crail:///path.
_URL = re.compile(r"crail:(?://([^/]*))?(/.*|)", re.IGNORECASE | re.DOTALL)
_ADDRESS = r"(?:\[[^/\]]*:[^/\]]*]|[\w.-]+):[0-9]+"
_HOST_AND_PORT = re.compile(rf"{_ADDRESS}(?:,{_ADDRESS})*(?=/|\Z)")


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
    is_cut_address = name and _ends_inside_address(name)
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
    if _ends_inside_address(host):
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
    return ClusterAddress(tuple(map(_exploded, parse_url(url).addresses))).url


def require_cluster(text: str, url: str) -> None:
    """Raises if `text` is a URL of another cluster than the one at `url`."""
    if (named := split_url(text)[0]) and not parse_url(named).overlaps(parse_url(url)):
        raise ValueError(f"{text!r} is in the cluster {named}, but this connection is to {url}")


def _exploded(address: Address) -> Address:
    if ":" not in address.host:
        return address
    ip, percent, zone = address.host.partition("%")
    return address._replace(host=ipaddress.ip_address(ip).exploded + percent + zone)


def _ends_inside_address(hosts: str) -> bool:
    last = hosts.rpartition(",")[2]
    return last.startswith("[") and "]" not in last


def _is_host(host: str) -> bool:
    if re.search(r":[0-9]+(,|$)|^\[.*:.*]$", host):
        return True
    with contextlib.suppress(ValueError):
        return parse_url(host).overlaps(parse_url(os.environ.get("CRAIL_URL", "")))
    return False
