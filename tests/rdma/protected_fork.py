"""A client that forks under libibverbs' protection, which lasts for the life of a process.

With the argument "old kernel", libibverbs is made to report a kernel that needs the protection.
"""

import os
import re
import sys
from pathlib import Path

import numpy
from pyverbs import fork

import crail
from tests.data import MIB, noise
from tests.rdma.tools import Child


def is_left_out_of_a_child(address):
    mappings = r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$"
    for start, end, flags in re.findall(
        mappings, Path("/proc/self/smaps").read_text(), re.M | re.S
    ):
        if int(start, 16) <= address < int(end, 16):
            return "dc" in flags.split()
    raise AssertionError("nothing is mapped there")


def read():
    array[:] = 0
    with fs.open("/file") as file:
        file.readinto(array)
    assert array.tobytes() == noise(MIB)


if sys.argv[1] == "old kernel":
    fork.is_fork_initialized = lambda: 0
else:
    os.environ["RDMAV_FORK_SAFE"] = "1"
fs, array = crail.connect(transport="rdma"), numpy.zeros(MIB, "u1")
read()
(memory,) = fs._session.group.rdma._memories.values()
assert is_left_out_of_a_child(memory.borrow(1)[0].address)
assert not is_left_out_of_a_child(array.ctypes.data + MIB // 2)
assert Child(read).succeeds()
read()
