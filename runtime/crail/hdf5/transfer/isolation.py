"""Runs libhdf5 in a child process.

libhdf5 trusts what it reads, so a damaged file can make it crash or loop for ever, and so can a
filter's plugin. In a child that ends as an error which names the object, and the parent clears up.
"""

import ctypes
import errno
import faulthandler
import mmap
import multiprocessing
import os
import resource
import signal
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from crail.hdf5.iod.view import quoted
from crail.hdf5.transfer.transfers import Progress
from crail.wire.errors import path_error

R = TypeVar("R")

_REPORT_SECONDS = 0.05
_LONGEST_TIMER = 1e8
_PR_SET_PDEATHSIG = 1
# The child's progress lies in shared memory, so that it is exact even after a crash.
_PROGRESS = struct.Struct("QQQ1024s")


def run_isolated(name: str, work: Callable[[Progress], R], progress: Progress, stall: float) -> R:
    """Returns what `work` returns in a child, or raises what it raises. `name` is for errors.

    The child is ended if it uses `stall` seconds of CPU without showing any progress.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with mmap.mmap(-1, _PROGRESS.size) as shared, receiver:
        child = context.Process(target=_run, args=(work, sender, shared, stall))
        try:
            with sender:
                child.start()
            is_over = False
            while not is_over:
                is_over = receiver.poll(_REPORT_SECONDS)
                *counts, path = _PROGRESS.unpack_from(shared)
                progress.objects, progress.bytes, progress.file_bytes = counts
                progress.path = path.rstrip(b"\0") or b"/"
                progress.show()
            result: R
            result, error = receiver.recv()
        except EOFError:
            child.join()
            cause = f"object {quoted(progress.path)}: {_describe_end(child.exitcode or 0, stall)}"
            raise path_error(errno.EIO, name, cause) from None
        finally:
            if child.pid:
                child.kill()
                child.join()
    if error:
        raise error
    return result


def _run(
    work: Callable[[Progress], Any], sender: Connection, shared: mmap.mmap, stall: float
) -> None:
    def report(progress: Progress) -> None:
        counts = progress.objects, progress.bytes, progress.file_bytes
        _PROGRESS.pack_into(shared, 0, *counts, progress.path)
        # The kernel ends the process when this runs out, even in the middle of a call.
        signal.setitimer(signal.ITIMER_PROF, min(stall, _LONGEST_TIMER))

    try:
        _prepare_child()
        progress = Progress(report)
        progress.show()
        sender.send((work(progress), None))
    except Exception as error:
        sender.send((None, error))
    finally:
        # Closing what a failure has left open is where libhdf5 crashes most.
        os._exit(0)


def _prepare_child() -> None:
    """The parent alone answers signals and reports a crash. The child never outlives it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    parent = multiprocessing.parent_process()
    if parent is None or parent.pid != os.getppid():
        os._exit(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _describe_end(exit_code: int, stall: float) -> str:
    if exit_code == -signal.SIGPROF:
        return (
            f"libhdf5 worked for {stall:g} s and made no progress, so the data is probably "
            "damaged; if it is only very large, raise --timeout"
        )
    if exit_code == -signal.SIGKILL:
        return "libhdf5's process was killed, probably for lack of memory"
    how = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    return f"libhdf5 crashed ({how}), so the data is probably damaged, or a filter's plugin faulty"
