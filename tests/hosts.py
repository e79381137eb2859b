"""Two hosts, made of network namespaces, with a link between them and no way to anywhere else."""

import contextlib
import ctypes
import os
import subprocess

_CLONE_NEWNET = 0x40000000
_MINE = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def _coming_back():
    with open(_MINE) as before:
        try:
            yield
        finally:
            _check(_libc.setns(before.fileno(), _CLONE_NEWNET))


class Host:
    def __init__(self, ip):
        self.ip = ip
        with _coming_back():
            _check(_libc.unshare(_CLONE_NEWNET))
            self.descriptor = os.open(_MINE, os.O_RDONLY)

    @contextlib.contextmanager
    def entered(self):
        """This thread is on the host, and so are the sockets, threads and processes it makes."""
        with _coming_back():
            _check(_libc.setns(self.descriptor, _CLONE_NEWNET))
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
