"""Hosts, ports and cluster URLs."""

import ipaddress
import re
from typing import NamedTuple

DEFAULT_PORT = 9060
SCHEME = "crail://"

_MOST_ADDRESSES = 16
_IPV6 = r"[0-9A-Fa-f:.]+(?:%[\w.-]+)?"
_ADDRESS = re.compile(rf"(?:\[({_IPV6})\]|([\w.-]*))(?::([0-9]{{1,5}}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{SCHEME}{self}"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("", "0.0.0.0", "::")


class ClusterAddress(NamedTuple):
    """What a cluster's URL names: some of its NameNodes, or a Service that leads to them."""

    addresses: tuple[Address, ...]

    def __str__(self) -> str:
        return ",".join(map(str, self.addresses))

    @property
    def url(self) -> str:
        return f"{SCHEME}{self}"

    def overlaps(self, other: "ClusterAddress") -> bool:
        """Whether the two have an address in common, and so are of one cluster."""
        return not set(self.addresses).isdisjoint(other.addresses)


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """`host:port`, of which one may be left out. An IPv6 host stands in brackets."""
    if re.fullmatch(_IPV6, text) and _is_ipv6(text):
        return Address(text, default_port)
    match = _ADDRESS.fullmatch(text)
    # The resolver would take a bare port for an IPv4 address: 9060 for 0.0.35.100.
    is_host = text and match and (_is_ipv6(match[1]) if match[1] else not match[2].isdigit())
    if not match or not is_host or int(match[3] or 0) > 65535:
        raise ValueError(f"{text!r} is not an address; write HOST:PORT, or [IPV6]:PORT")
    return Address(match[1] or match[2], int(match[3] or default_port))


def parse_url(url: str) -> ClusterAddress:
    """The addresses in `crail://host[:port][,host[:port]...]`. Each may have the scheme, or not."""
    try:
        # One order and one spelling for each, so that URLs can be compared.
        addresses = sorted(set(map(_canonical, url.split(","))))
    except ValueError:
        forms = "crail://HOST:PORT,HOST:PORT" if "," in url else "crail://HOST or crail://HOST:PORT"
        raise ValueError(f"{url!r} is not a cluster's URL; write {forms}") from None
    if len(addresses) > _MOST_ADDRESSES:
        raise ValueError(
            f"a cluster's URL may have {_MOST_ADDRESSES} addresses; name only NameNodes"
        )
    return ClusterAddress(tuple(addresses))


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    # A socket that listens on both families shows an IPv4 peer as ::ffff:a.b.c.d.
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _canonical(text: str) -> Address:
    text = text.strip().rstrip("/")
    if text.lower().startswith(SCHEME):
        text = text[len(SCHEME) :]
    host, port = parse_address(text.strip())
    if not host.encode("idna") or not port:
        raise ValueError(f"{text!r} lacks a host or a port")
    return Address(str(ipaddress.ip_address(host)) if ":" in host else host.lower(), port)


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False
