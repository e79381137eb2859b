"""Ways to look at processes and at a client's blocks."""

import collections
import ctypes
import os
import re
import resource
import signal
import subprocess
import traceback
from pathlib import Path

from crail.wire import namenode as calls
from crail.wire.blocks import unpack_block
from crail.wire.records import AllocationRequest


class Child:
    """Runs a function in a forked process."""

    def __init__(self, work):
        self.pid = os.fork()
        if not self.pid:
            try:
                work()
            except BaseException:
                os.write(2, traceback.format_exc().encode())
                os._exit(1)
            os._exit(0)

    def wait_until_stopped(self):
        assert os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1]), "the child has ended"

    def succeeds(self):
        os.kill(self.pid, signal.SIGCONT)
        return os.waitpid(self.pid, 0)[1] == 0


def limit_locking(size):
    """Puts this process where a pod is: under a lock limit, and without capabilities."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(version_3, (ctypes.c_uint32 * 6)()) == 0


def memory(field, pid="self"):
    """Bytes, such as VmPin: those that are registered."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def holdings(pid=None):
    """What the kernel counts against a process: descriptors, pinned bytes and verbs objects."""
    pid = pid or os.getpid()
    held = collections.Counter(
        descriptors=len(os.listdir(f"/proc/{pid}/fd")), pinned=memory("VmPin", pid)
    )
    threads = os.listdir(f"/proc/{pid}/task")
    for kind in "qp", "cq", "mr", "cm_id":
        listing = subprocess.check_output(["rdma", "resource", "show", kind], text=True)
        held[kind] = sum(maker in threads for maker in re.findall(r" pid (\d+) ", listing))
    return held


def first_copy(fs, path):
    """The first block of a file: its copy, and the DataNode that has it."""
    page = fs._session.namenode.call(calls.open_file, path).page
    return unpack_block(page.blocks[0]).copies[0], page.peers[0]


def allocate(fs, size, lease=None):
    """The alias of a lease that nobody renews, a block's copy under it, and its DataNode."""
    namenode = fs._session.namenode
    lease = lease or namenode.call(calls.open_lease, 0)[0]
    alias, page, *_ = namenode.call(
        calls.allocate, lease, "/unpublished", None, AllocationRequest(size, 0, False, None, ())
    )
    return alias, unpack_block(page.blocks[0]).copies[0], page.peers[0]
