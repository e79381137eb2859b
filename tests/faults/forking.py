"""Starts a storm's processes by forking one that has made their imports.

Most faults end a process, and a new interpreter would take more CPU than all else in a fault. Each
child is still a process of its own, with its own environment and namespaces. It needs root.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import threading
import warnings

from crail.local.processes import ProcessGroup, Server
from tests import namespaces

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.faults.preloaded"])
# Starting one process polls all others, and an exit code can be read only once.
_polling = threading.Lock()


class Forked:
    """As `Popen` of `python -m MODULE ARGUMENTS`, in the calling thread's network namespace.

    Its standard error goes to `log`. With a `boot` file, it takes that for its host's boot id.
    """

    def __init__(self, command, environment, log, group, boot=None, own_mounts=False):
        self.args = command
        (their_input, our_input), (our_output, their_output) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(our_input, "wb", 0), os.fdopen(our_output, "rb")
        descriptors = [
            their_input,
            their_output,
            os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND),
            os.open("/proc/thread-self/ns/net", os.O_RDONLY),
        ]
        # A connection is the one kind of descriptor that `multiprocessing` hands to a child.
        handles = list(map(multiprocessing.connection.Connection, descriptors))
        settings = command, os.environ | environment, handles, group, boot, own_mounts
        self._process = _context.Process(target=_become, args=settings)
        with _polling:
            self._process.start()
        for handle in handles:
            handle.close()
        self.pid = self._process.pid

    def poll(self):
        with _polling:
            return self._process.exitcode

    def wait(self, timeout=None):
        if self.poll() is None:
            multiprocessing.connection.wait([self._process.sentinel], timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        self.stdin.close()
        self.stdout.close()
        return code

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkedServer(Server):
    def __init__(self, role, log, process):
        self.role, self.log, self.process = role, log, process


class ForkingGroup(ProcessGroup):
    def start(self, arguments, environment, log, launcher=()):
        # A `Disk`'s launcher does nothing but set the boot id, whose file is its last word.
        return self.fork(["crail", *arguments], environment, log, *launcher[-1:])

    def fork(self, command, environment, log, boot=None, own_mounts=False):
        process = Forked(command, environment, log, self._watchdog.pid, boot, own_mounts)
        self.servers.append(ForkedServer(command[1], log, process))
        return self.servers[-1]


def _become(command, environment, handles, group, boot, own_mounts):
    os.setpgid(0, group)
    *streams, network = (handle.fileno() for handle in handles)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    namespaces.enter_network(network)
    for handle in handles:
        handle.close()
    if boot or own_mounts:
        namespaces.keep_mounts_private()
    if boot:
        namespaces.bind(boot, "/proc/sys/kernel/random/boot_id")
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = command
    warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning, "runpy")
    runpy.run_module(command[0], run_name="__main__")
