"""Hosts made of network namespaces, and a router between them that can drop what one sends another.

The namespaces have no names and no way out, and vanish with their last process. It needs root.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from tests import namespaces
from tests.lab.rigs import unavailable

AVAILABLE = not os.geteuid() and shutil.which("ip")


class Network:
    """Within `with`, this thread and all that it starts are on the router, and reach every host."""

    def __init__(self, names):
        if not AVAILABLE:
            unavailable("partitions need root and iproute2")
        self._subnets = {name: f"10.99.{number}" for number, name in enumerate(names)}
        self._namespaces = {}

    def address(self, name):
        return f"{self._subnets[name]}.2"

    def gateway(self, name):
        """The router's address, as this host sees it."""
        return f"{self._subnets[name]}.1"

    @contextlib.contextmanager
    def on(self, name):
        """The processes that this thread starts meanwhile run on this host."""
        namespaces.enter_network(self._namespaces[name])
        try:
            yield
        finally:
            namespaces.enter_network(self._router)

    @contextlib.contextmanager
    def dropping(self, links):
        """Meanwhile every packet from the first host of each pair to the second is lost."""
        rules = [f"from {self.address(a)} to {self.address(b)} blackhole" for a, b in set(links)]
        _ip(*(f"rule add {rule}" for rule in rules))
        yield
        _ip(*(f"rule del {rule}" for rule in rules))

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(namespaces.enter_network, _hold_namespace(stack))
            for name in self._subnets:
                namespaces.new_network()
                self._namespaces[name] = _hold_namespace(stack)
            namespaces.new_network()
            self._router = _hold_namespace(stack)
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
            _ip("link set lo up")
            for name, subnet in self._subnets.items():
                host = f"/proc/{os.getpid()}/fd/{self._namespaces[name]}"
                _ip(
                    f"link add name to-{name} up type veth peer name eth0 netns {host}",
                    f"address add {subnet}.1/24 dev to-{name}",
                )
                with self.on(name):
                    _ip(
                        "link set lo up",
                        "link set eth0 up",
                        f"address add {subnet}.2/24 dev eth0",
                        f"route add default via {subnet}.1",
                    )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


def _hold_namespace(stack):
    descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    stack.callback(os.close, descriptor)
    return descriptor


def _ip(*commands):
    lines = "".join(f"{command}\n" for command in commands)
    subprocess.run(["ip", "-batch", "-"], input=lines, text=True, check=True, timeout=60)
