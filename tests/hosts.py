"""Two hosts, made of network namespaces, with a link between them and no way to anywhere else."""

import contextlib
import os
import subprocess

from tests.namespaces import enter_network, new_network

_MINE = "/proc/thread-self/ns/net"


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def _coming_back():
    with open(_MINE) as before:
        try:
            yield
        finally:
            enter_network(before.fileno())


class Host:
    def __init__(self, ip):
        self.ip = ip
        with _coming_back():
            new_network()
            self.descriptor = os.open(_MINE, os.O_RDONLY)

    @contextlib.contextmanager
    def entered(self):
        """This thread is on the host, and so are the sockets, threads and processes it makes."""
        with _coming_back():
            enter_network(self.descriptor)
            yield self


@contextlib.contextmanager
def two_hosts():
    """It raises PermissionError without the right to make namespaces."""
    first, second = Host("192.0.2.1"), Host("192.0.2.2")
    try:
        with first.entered():
            other = f"/proc/{os.getpid()}/fd/{second.descriptor}"
            _ip("link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", other)
        for host in first, second:
            with host.entered():
                _ip("address", "add", f"{host.ip}/24", "dev", "link0")
                _ip("link", "set", "link0", "up")
                _ip("link", "set", "lo", "up")
        yield first, second
    finally:
        os.close(first.descriptor)
        os.close(second.descriptor)
