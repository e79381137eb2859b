"""The threads that take the kernel's requests.

Python serves fastest on one thread, which can poll for the next request and never waits for the
GIL. But a request may take seconds, in a failover or a fetch from a bucket. So one thread serves,
and a watcher adds another whenever all are busy and a request waits. A thread that finds another
one listening ends.
"""

import contextlib
import ctypes
import errno
import os
import select
import threading
import time

from crail.mount import libfuse
from crail.mount.write_behind import WriteBehind
from crail.net.spin import FOR_A_REQUEST, SocketSpin

MOST_THREADS = 32
_WATCH_SECONDS = 0.005


class Workers:
    def __init__(self, session: int, write_behind: WriteBehind) -> None:
        self._session, self._write_behind = session, write_behind
        self._descriptor: int = libfuse.session_fd(session)
        self._threads: set[threading.Thread] = set()
        self._listening: set[int] = set()
        # It is cleared when nothing has happened for a while, and the watcher then sleeps.
        self._is_active = threading.Event()
        self._has_ended = False
        self._failure = 0

    def serve_one(self) -> None:
        """Serves a request on this thread."""
        buffer = libfuse.Buffer()
        if libfuse.receive(self._session, ctypes.byref(buffer)) > 0:
            libfuse.process(self._session, ctypes.byref(buffer))
        libfuse.free(buffer.mem)

    def watch(self) -> None:
        """Returns once the file system is unmounted."""
        requests = select.poll()
        requests.register(self._descriptor, select.POLLIN)
        while not self._has_ended:
            self._is_active.wait()
            time.sleep(_WATCH_SECONDS)
            if self._listening:
                self._is_active.clear()
                if not self._listening or self._has_ended:
                    self._is_active.set()
            elif self._write_behind.began_within(_WATCH_SECONDS):
                # The program's next write waits, and a new thread would only wait for its lock.
                continue
            elif len(self._threads) < MOST_THREADS and requests.poll(0):
                # If the system allows no more threads, the request waits for those that there are.
                with contextlib.suppress(RuntimeError):
                    self.start()
        if self._failure:
            cause = f"the kernel's requests cannot be read: {os.strerror(self._failure)}"
            raise OSError(self._failure, cause)

    def stop(self, seconds: float) -> None:
        """Takes no more requests, and gives those that are under way some time to finish."""
        self._has_ended, deadline = True, time.monotonic() + seconds
        for thread in self._threads.copy():
            while thread.is_alive() and thread.ident not in self._listening:
                if time.monotonic() > deadline:
                    return
                thread.join(_WATCH_SECONDS)

    def start(self) -> None:
        """Starts one more thread."""
        threading.Thread(target=self._serve, name="crail-mount", daemon=True).start()

    def _serve(self) -> None:
        session, listening, is_active = self._session, self._listening, self._is_active
        self._threads.add(threading.current_thread())
        me, buffer = threading.get_ident(), libfuse.Buffer()
        address, spin = ctypes.addressof(buffer), SocketSpin(self._descriptor, FOR_A_REQUEST)
        try:
            while not (listening or self._has_ended):
                listening.add(me)
                spin()
                size = libfuse.receive(session, address)
                listening.discard(me)
                if size <= 0 and size not in (-errno.EINTR, -errno.EAGAIN):
                    self._failure = 0 if self._has_ended or size == -errno.ECONNABORTED else -size
                    self._has_ended = True
                if not is_active.is_set():
                    is_active.set()
                if size > 0:
                    libfuse.process(session, address)
        finally:
            libfuse.free(buffer.mem)
            self._threads.discard(threading.current_thread())
