"""Finding the device, in sysfs trees and annotations shaped like those of real hosts."""

import errno
import ipaddress
import itertools
import json
import threading

import pytest

from crail.net.rdma.discovery import Host
from tests.data import raises_errno

VF = {"CRAIL_RDMA_RESOURCE": "nvidia.com/rdma_vf"}
GIVEN = "PCIDEVICE_NVIDIA_COM_RDMA_VF"
DEFAULT_NETWORK = {"name": "cilium", "interface": "eth0", "ips": ["10.244.1.7"], "default": True}


class Machine:
    def __init__(self, root):
        self.root = root
        self.status = root / "network-status"

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def card(self, device, unit, *addresses, interface="net1", state="4: ACTIVE", bus="pci"):
        """Its table is sparse: four empty entries, then each address for RoCE v1 and for v2."""
        port = f"class/infiniband/{device}/ports/1"
        (self.root / f"bus/{bus}/devices/{unit}/infiniband/{device}").mkdir(parents=True)
        self.write(f"{port}/state", state)
        self.write(f"{port}/link_layer", "Ethernet")
        for entry in range(16):
            self.write(f"{port}/gids/{entry}", ipaddress.ip_address("::").exploded)
            # As in sysfs, an empty entry's attributes are there and cannot be read.
            (self.root / f"{port}/gid_attrs/types/{entry}").mkdir(parents=True)
        for number, address in enumerate(["fe80::5054:ff:fe12:3456", *addresses]):
            packed = ipaddress.ip_address(address if ":" in address else f"::ffff:{address}").packed
            for entry, kind in enumerate(["IB/RoCE v1", "RoCE v2"], 4 + 2 * number):
                (self.root / f"{port}/gid_attrs/types/{entry}").rmdir()
                self.write(f"{port}/gids/{entry}", packed.hex(":", 2))
                self.write(f"{port}/gid_attrs/types/{entry}", kind)
                self.write(f"{port}/gid_attrs/ndevs/{entry}", interface)

    def attach(self, *entries, wanted="sriov-rdma"):
        self.status.write_text(json.dumps([DEFAULT_NETWORK, *entries]))
        return {"CRAIL_RDMA_NETWORK": wanted, "CRAIL_RDMA_NETWORK_STATUS": str(self.status)}

    def host(self, environment=None, status_seconds=0):
        return Host(environment or {}, self.root, status_seconds)

    def choice(self, environment=None, wanted="auto"):
        gid = self.host(environment).listening_gid(wanted)
        return gid.device, gid.entry, str(gid.address)


@pytest.fixture
def bare(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def machine(bare):
    bare.card("mlx5_2", "0000:3b:00.1", "10.1.0.5", interface="net2")
    bare.card("mlx5_3", "0000:3b:00.2", "10.2.0.5")
    return bare


def refused(cause):
    return raises_errno(errno.ENOTSUP, cause)


def test_one_device_needs_no_hint_and_roce_v2_is_taken(bare):
    bare.card("mlx5_0", "0000:3b:00.0", "10.2.0.5")
    assert bare.choice() == ("mlx5_0", 7, "10.2.0.5")


def test_the_first_of_several_is_never_just_taken(machine):
    with refused(r"several RDMA interfaces.*10\.1\.0\.5.*10\.2\.0\.5.*--rdma IP"):
        machine.choice({"CRAIL_RDMA_RESOURCE": "rdma/hca_shared"})


def test_an_address_names_its_device(machine):
    assert machine.choice(wanted="10.1.0.5") == ("mlx5_2", 7, "10.1.0.5")
    with refused(r"no RDMA device has the address 10\.9\.9\.9; there are: 10\.1\.0\.5"):
        machine.choice(wanted="10.9.9.9")
    with pytest.raises(ValueError, match="an IP address or auto, not 'eth0'"):
        machine.choice(wanted="eth0")


@pytest.mark.parametrize(
    "info",
    [
        None,
        "",
        "not json",
        "[]",
        '{"0000:3b:00.2": {"generic": {"deviceID": "0000:3b:00.2"}}}',
        '{"0000:3b:00.2": {"rdma": {"uverbs": "/dev/infiniband/uverbs3"}}}',
        '{"0000:3b:00.2": {"rdma": {"rdma_dev": "mlx5_3"}}}',
    ],
)
def test_the_device_plugins_unit_leads_to_the_device(machine, info):
    environment = VF | {GIVEN: "0000:3b:00.2"} | ({} if info is None else {f"{GIVEN}_INFO": info})
    assert machine.choice(environment) == ("mlx5_3", 7, "10.2.0.5")


@pytest.mark.parametrize("variable", ["PCIDEVICE_MY-ORG_IO_RDMA-A", "PCIDEVICE_MY_ORG_IO_RDMA_A"])
def test_a_resource_with_hyphens_among_others(machine, variable):
    others = {"CRAIL_RDMA_RESOURCE": "my-org.io/rdma-a", GIVEN: "0000:3b:00.2"}
    assert machine.choice(others | {variable: "0000:3b:00.1"})[0] == "mlx5_2"


def test_a_sub_function_is_found_by_its_info_or_its_bus(machine):
    machine.card("mlx5_9", "mlx5_core.sf.4", "10.3.0.5", bus="auxiliary")
    assert machine.choice(VF | {GIVEN: "mlx5_core.sf.4"})[0] == "mlx5_9"
    info = json.dumps({"sf7": {"rdma": {"rdma_dev": "mlx5_9"}}})
    assert machine.choice(VF | {GIVEN: "sf7", f"{GIVEN}_INFO": info})[0] == "mlx5_9"


@pytest.mark.parametrize(
    ("wanted", "listed"),
    [("net", "net"), ("net", "team/net"), ("team/net", "net"), ("team/net", "team/net")],
)
def test_the_attachment_chooses_among_devices(machine, wanted, listed):
    network = machine.attach({"name": listed, "ips": ["10.1.0.5"]}, wanted=wanted)
    assert machine.choice(network | VF | {GIVEN: "0000:3b:00.2,0000:3b:00.1"})[0] == "mlx5_2"


def test_ipv6(bare):
    bare.card("mlx5_0", "0000:3b:00.0", "fd00:2::5", "10.2.0.5")
    assert bare.choice() == ("mlx5_0", 9, "10.2.0.5")
    network = bare.attach({"name": "sriov-rdma", "ips": ["fd00:0002::0005"]})
    assert bare.choice(network) == ("mlx5_0", 7, "fd00:2::5")
    assert bare.host(network).source_for("fd00:2::9") == "fd00:2::5"
    with refused("no IPv4 address"):
        bare.host(network).source_for("10.2.0.9")


@pytest.fixture
def infiniband(bare):
    """Two cards of two ports each. No interface is listed under them, as in a pod."""
    for card, number in itertools.product([0, 1], [1, 2]):
        port = f"class/infiniband/mlx5_{card}/ports/{number}"
        bare.write(f"{port}/state", "4: ACTIVE")
        bare.write(f"{port}/link_layer", "InfiniBand")
        bare.write(f"{port}/gids/0", f"fe80:0000:0000:0000:b859:9f03:00d4:{card:02}{number:02}")
        bare.write(f"{port}/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000")
    return bare


def add_interface(machine, name, card, port, kind=32):
    machine.write(f"class/net/{name}/type", kind)
    gid = f"fe:80:00:00:00:00:00:00:b8:59:9f:03:00:d4:{card:02}:{port:02}"
    machine.write(f"class/net/{name}/address", f"00:00:10:49:{gid}")


@pytest.mark.parametrize("wanted", ["auto", "127.0.0.1"])
def test_an_ipoib_child_is_found_by_the_gid_in_its_hardware_address(infiniband, wanted):
    # The child is played by the one interface that has an IP address on every machine.
    add_interface(infiniband, "lo", card=1, port=2)
    add_interface(infiniband, "ib-without-ip", card=0, port=1)
    gid = infiniband.host().listening_gid(wanted)
    assert str(gid) == "127.0.0.1 (lo, mlx5_1/2, GID 0)"


@pytest.mark.parametrize("other", [{"card": 2}, {"card": 1, "kind": 1}], ids=["card", "kind"])
def test_another_interface_is_not_taken_for_a_ports_own(infiniband, other):
    add_interface(infiniband, "lo", port=1, **other)
    with refused("has no RoCE v2 or IPoIB address"):
        infiniband.choice()


def test_the_annotation_may_come_late(machine):
    entry = {"name": "sriov-rdma", "ips": ["10.2.0.5"]}
    network = machine.attach(entry)
    late = machine.status.rename(machine.root / "late")
    threading.Timer(0.2, late.rename, [machine.status]).start()
    assert machine.host(network, status_seconds=60).listening_gid("auto").device == "mlx5_3"


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ("", "no network-status annotation.*Multus is installed"),
        ("{", "does not hold Multus' network-status"),
        ('[{"name": "cilium"}, 7]', "attached to .*cilium, not to network team/net"),
        ('[{"name": "other/net", "ips": ["10.2.0.5"]}]', "not to network team/net"),
        ('[{"name": "team/net"}]', "gave the pod no address; check its ipam"),
        ('[{"name": "team/net", "ips": ["10.7.0.1"]}]', r"10\.7\.0\.1, which is no RoCE v2"),
    ],
)
def test_a_missing_attachment_is_explained(machine, status, cause):
    network = machine.attach(wanted="team/net")
    machine.status.write_text(status)
    with refused(cause):
        machine.choice(network)


def test_what_is_wrong_with_the_device_is_explained(bare):
    with refused("no RDMA device in /sys/class/infiniband; load"):
        bare.choice()
    bare.card("mlx5_0", "0000:3b:00.0", "10.2.0.5", state="1: DOWN")
    for wanted in "auto", "10.2.0.5":
        with refused("mlx5_0/1 is DOWN; check the link"):
            bare.choice(wanted=wanted)
    bare.card("mlx5_1", "0000:3b:00.1")
    with refused("mlx5_1/1 has no RoCE v2 or IPoIB address; give"):
        bare.choice()
    with refused(r"gave 0000:af:00\.1, which has no RDMA device; set isRdma"):
        bare.choice(VF | {GIVEN: "0000:af:00.1"})
    info = json.dumps({"a": {"rdma": {"rdma_dev": "mlx5_8"}}})
    with refused("gave mlx5_8, but only mlx5_0, mlx5_1 can be seen"):
        bare.choice(VF | {GIVEN: "a", f"{GIVEN}_INFO": info})


def test_a_client_calls_from_the_device_that_it_was_given(machine):
    assert machine.host().source_for("10.1.0.9") is None
    assert machine.host({GIVEN: "0000:3b:00.2"}).source_for("10.1.0.9") == "10.2.0.5"
    both = machine.host({GIVEN: "0000:3b:00.2,0000:3b:00.1", "PCIDEVICE_A_GPU": "0000:af:00.0"})
    assert [both.source_for(ip) for ip in ("10.1.0.9", "10.2.0.9")] == ["10.1.0.5", "10.2.0.5"]
