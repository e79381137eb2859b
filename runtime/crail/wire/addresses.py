"""Hosts, ports and cluster URLs."""

import ipaddress
import re
from typing import NamedTuple

DEFAULT_PORT = 9060
SCHEME = "crail://"

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]*))(?::([0-9]{1,5}))?")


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


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    """`host:port`, of which one may be left out. An IPv6 host stands in brackets."""
    if _is_ipv6(text):
        return Address(text, default_port)
    match = _ADDRESS.fullmatch(text)
    # The resolver would take a bare port for an IPv4 address: 9060 for 0.0.35.100.
    is_host = text and match and (_is_ipv6(match[1]) if match[1] else not match[2].isdigit())
    if not match or not is_host or int(match[3] or 0) > 65535:
        raise ValueError(f"{text!r} is not an address; write HOST:PORT, or [IPV6]:PORT")
    return Address(match[1] or match[2], int(match[3] or default_port))


def parse_url(url: str) -> Address:
    """The NameNode's address in `crail://host[:port]`. The scheme may be left out."""
    text = url.strip()
    if text.lower().startswith(SCHEME):
        text = text[len(SCHEME) :]
    try:
        address = parse_address(text.rstrip("/"))
        address.host.encode("idna")
    except ValueError:
        address = Address("", 0)
    if not address.host or not address.port:
        raise ValueError(f"{url!r} is not a cluster's URL; write crail://HOST or crail://HOST:PORT")
    # One spelling for each, so that URLs can be compared.
    host = address.host
    return address._replace(host=str(ipaddress.ip_address(host)) if ":" in host else host.lower())


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False
