"""Which device and address to use: from sysfs, the device plugin's variables and Multus' status.

A pod can often see every device of its host, but may use only the one that it was given, and its
RDMA address is not its pod IP. So each source narrows the choice, and if several candidates remain
a server refuses to guess.
"""

import fcntl
import ipaddress
import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from crail.net.rdma.library import unsupported

Ip = ipaddress.IPv4Address | ipaddress.IPv6Address

_STATUS_SECONDS = 30.0
_SIOCGIFADDR = 0x8915
_ARPHRD_INFINIBAND = "32"


class Gid(NamedTuple):
    """An IP address at which a port can be reached."""

    device: str
    port: int
    entry: int
    interface: str
    address: Ip

    def __str__(self) -> str:
        return f"{self.address} ({self.interface}, {self.device}/{self.port}, GID {self.entry})"


class Port(NamedTuple):
    device: str
    number: int
    state: str
    gids: tuple[Gid, ...]

    def __str__(self) -> str:
        return f"{self.device}/{self.number}"


class _Attachment(NamedTuple):
    name: str
    addresses: frozenset[Ip]


@dataclass(frozen=True)
class Host:
    """The RDMA that this process can see. Each refusal names its cause and a remedy."""

    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    sysfs: Path = Path("/sys")
    status_seconds: float = _STATUS_SECONDS

    def devices(self) -> list[str]:
        if names := _names(self.sysfs / "class/infiniband"):
            return names
        raise unsupported(
            "there is no RDMA device in /sys/class/infiniband; load the card's driver or, in a "
            "pod, ask for the device plugin's resource"
        )

    def ports(self) -> list[Port]:
        """Those of the devices that the device plugin gave, or of all if it named none."""
        present, given = self.devices(), self._given_devices()
        if given and not given.intersection(present):
            raise unsupported(
                f"the device plugin gave {_listed(given)}, but only {_listed(present)} can be "
                "seen here; check the RDMA CNI and the mode in `rdma system`"
            )
        return [
            self._port(device, int(number))
            for device in present
            if not given or device in given
            for number in _names(self.sysfs / "class/infiniband" / device / "ports")
        ]

    def active_ports(self) -> list[Port]:
        ports = self.ports()
        if active := [port for port in ports if port.state == "ACTIVE"]:
            return active
        raise _inactive(ports)

    def gids(self) -> list[Gid]:
        """The addresses that this process is meant to use, the preferred first."""
        active, attachment = self.active_ports(), self._attachment()
        gids = [gid for port in active for gid in port.gids]
        if attachment:
            gids = [gid for gid in gids if gid.address in attachment.addresses]
            if not gids:
                raise unsupported(
                    f"network {attachment.name} gave {_listed(attachment.addresses)}, which is no "
                    f"RoCE v2 or IPoIB address of {_listed(active)}; check that the attachment "
                    "belongs to the same device as the resource"
                )
        if not gids:
            raise unsupported(
                f"{_listed(active)} has no RoCE v2 or IPoIB address; give its interface an IP "
                "address or, in a pod, attach the device's network (spec.rdma.network)"
            )
        return sorted(gids, key=lambda gid: gid.address.version)

    def listening_gid(self, wanted: str) -> Gid:
        """Where a server listens. `wanted` is an IP address, or "auto"."""
        if wanted != "auto":
            return self._gid_of(wanted)
        gids = self.gids()
        if len({(gid.device, gid.port, gid.interface) for gid in gids}) > 1:
            raise unsupported(
                f"several RDMA interfaces would do: {_listed(gids)}; choose one with --rdma IP "
                "or, in a pod, with spec.rdma.network"
            )
        return gids[0]

    def source_for(self, target: str) -> str | None:
        """The address from which a client calls `target`. None leaves it to the routing table."""
        self.devices()
        if not (self._given_devices() or self.environment.get("CRAIL_RDMA_NETWORK")):
            return None
        peer = ipaddress.ip_address(target)
        ours = [gid.address for gid in self.gids() if gid.address.version == peer.version]
        if not ours:
            raise unsupported(f"this pod's RDMA network has no IPv{peer.version} address")
        # The longest common prefix, which with several rails is the one on the peer's rail.
        return str(min(ours, key=lambda address: (int(address) ^ int(peer)).bit_length()))

    def _gid_of(self, wanted: str) -> Gid:
        address = _ip(wanted)
        if address is None:
            raise ValueError(f"--rdma takes an IP address or auto, not {wanted!r}")
        ports = self.ports()
        for port in ports:
            for gid in port.gids:
                if gid.address == address:
                    if port.state != "ACTIVE":
                        raise _inactive([port])
                    return gid
        known = _listed([gid for port in ports for gid in port.gids]) or "none"
        raise unsupported(f"no RDMA device has the address {address}; there are: {known}")

    def _port(self, device: str, number: int) -> Port:
        folder = self.sysfs / "class/infiniband" / device / "ports" / str(number)
        state = _text(folder / "state").rpartition(" ")[2] or "UNKNOWN"
        if _text(folder / "link_layer") == "InfiniBand":
            found = _ipoib_addresses(folder, self.sysfs / "class/net")
        else:
            found = _roce_addresses(folder)
        return Port(device, number, state, tuple(Gid(device, number, *each) for each in found))

    def _given_devices(self) -> set[str]:
        """The shared device plugin names none. Without a resource's name, every plugin counts."""
        resource = self.environment.get("CRAIL_RDMA_RESOURCE", "")
        variables = [
            name
            for name in self.environment
            if name.startswith("PCIDEVICE_") and not name.endswith("_INFO")
        ]
        if not resource:
            return {device for name in variables for device in self._devices_in(name)}
        # A shell on the way here drops a variable with a hyphen, so some plugins write "_".
        wanted = "PCIDEVICE_" + resource.upper().translate(str.maketrans("./-", "___"))
        for name in variables:
            if name.replace("-", "_") == wanted:
                if devices := self._devices_in(name):
                    return devices
                raise unsupported(
                    f"{resource} gave {self.environment[name] or 'nothing'}, which has no RDMA "
                    "device; set isRdma in the device plugin's configuration"
                )
        return set()

    def _devices_in(self, variable: str) -> set[str]:
        info = _json(self.environment.get(f"{variable}_INFO", ""))
        devices = set()
        for unit in filter(None, map(str.strip, self.environment[variable].split(","))):
            named = _within(info, unit, "rdma", "rdma_dev")
            if isinstance(named, str) and named:
                devices.add(named)
                continue
            for bus in "pci", "auxiliary":
                devices.update(_names(self.sysfs / "bus" / bus / "devices" / unit / "infiniband"))
        return devices

    def _attachment(self) -> _Attachment | None:
        network = self.environment.get("CRAIL_RDMA_NETWORK", "")
        path = self.environment.get("CRAIL_RDMA_NETWORK_STATUS", "")
        if not (network and path):
            return None
        # The kubelet fills the file a little after the container has started.
        deadline = time.monotonic() + self.status_seconds
        while not (text := _text(Path(path))):
            if time.monotonic() > deadline:
                raise unsupported(
                    f"the pod has no network-status annotation after {self.status_seconds:g} s, "
                    f"so network {network} is not attached; check that Multus is installed"
                )
            time.sleep(0.1)
        entries = _json(text)
        if not isinstance(entries, list):
            raise unsupported(f"{path} does not hold Multus' network-status, a JSON list")
        names = [str(_within(entry, "name")) for entry in entries]
        for name, entry in zip(names, entries, strict=True):
            if _same_network(name, network):
                ips = _within(entry, "ips")
                addresses = {_ip(str(ip)) for ip in ips} if isinstance(ips, list) else set()
                if found := frozenset(filter(None, addresses)):
                    return _Attachment(network, found)
                raise unsupported(f"network {network} gave the pod no address; check its ipam")
        raise unsupported(
            f"the pod is attached to {_listed(names) or 'nothing'}, not to network {network}; "
            "check the NetworkAttachmentDefinition and the pod's events"
        )


def _roce_addresses(port: Path) -> Iterator[tuple[int, str, Ip]]:
    for entry in sorted(map(int, _names(port / "gids"))):
        if _text(f"{port}/gid_attrs/types/{entry}") != "RoCE v2":
            continue
        address = _ip(_text(port / f"gids/{entry}"))
        if address and not (address.is_unspecified or address.is_link_local):
            yield entry, _text(port / f"gid_attrs/ndevs/{entry}"), address


def _ipoib_addresses(port: Path, interfaces: Path) -> Iterator[tuple[int, str, Ip]]:
    """InfiniBand's GIDs are not IP addresses, so rdma_cm goes by the port's IPoIB interfaces.

    Only a parent interface is listed under its device, and a pod or a partition has a child.
    So, like rdma_cm, this goes by the GID in which an interface's hardware address ends.
    """
    entries = {
        _text(port / "gids" / entry).replace(":", ""): int(entry) for entry in _names(port / "gids")
    }
    for name in _names(interfaces):
        if _text(interfaces / name / "type") == _ARPHRD_INFINIBAND:
            gid = _text(interfaces / name / "address").replace(":", "")[-32:]
            if gid in entries and (address := _ipv4_address(name)):
                yield entries[gid], name, address


def _ipv4_address(interface: str) -> Ip | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(interface).ljust(40, b"\0"))
        except OSError:
            return None
    return ipaddress.IPv4Address(answer[20:24])


def _inactive(ports: list[Port]) -> OSError:
    states = ", ".join(f"{port} is {port.state}" for port in ports)
    return unsupported(f"no active RDMA port: {states}; check the link with `rdma link`")


def _same_network(one: str, other: str) -> bool:
    """Either may come without its namespace."""
    if "/" in one and "/" in other:
        return one == other
    return one.rpartition("/")[2] == other.rpartition("/")[2]


def _ip(text: str) -> Ip | None:
    try:
        address = ipaddress.ip_address(text.partition("/")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _text(path: Path | str) -> str:
    """Empty for a file that is missing or, like an unused GID entry, cannot be read."""
    try:
        # Unbuffered, since a table may have a thousand entries.
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _listed(values: Any) -> str:
    return ", ".join(sorted(map(str, values)))
