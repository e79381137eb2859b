"""Keeps all of a client's leases: its writers', its splits' and its HDF5 files'.

One thread reports what the client holds, on a TCP connection that serves nothing else. While that
thread cannot run, say because a compiled call holds the GIL, the open connection shows the NameNode
that the process lives. Thread and connection exist only while something is held.

A finalizer or a signal handler can add a holder in the middle of any of this, and an interrupt can
end an `add` anywhere. So no flag says that the thread runs: it holds a lock for as long as it does.
"""

import contextlib
import functools
import logging
import math
import os
import secrets
import select
import socket
import threading
import time
import weakref

from crail.client.core.driver import Driver, LeaseHolder
from crail.client.core.leases import report_parts
from crail.client.settings import Settings
from crail.endpoints.blocking import run
from crail.net import sockets
from crail.net.backoff import attempt_timeout
from crail.net.sweeper import start_thread
from crail.rpc.channel import SocketChannel, shake_hands
from crail.rpc.client import RpcClient, result_of
from crail.rpc.leader import ROLE, LeaderFinder
from crail.rpc.retry import CallRetry
from crail.wire import namenode as calls
from crail.wire.addresses import Address
from crail.wire.framing import encode
from crail.wire.handshake import expect
from crail.wire.records import Holdings, Renewed

log = logging.getLogger("crail")

_REPORTS_PER_LEASE = 5
# How soon the thread notices a lost connection, an earlier report that is due, or its own end.
_LOOK_SECONDS = 0.25
_LOCK_SECONDS = 1.0


class _PresenceConnection:
    def __init__(
        self,
        settings: Settings,
        cluster: str,
        finder: LeaderFinder,
        address: Address,
        seconds: float,
    ) -> None:
        self._pid = os.getpid()
        self._finder = finder
        self._socket = sockets.connect(address, seconds)
        self._channel = SocketChannel(self._socket)
        self.is_usable = True
        try:
            greeting = shake_hands(self._channel, settings.token)
            expect(greeting, ROLE, cluster)
            finder.greeted(address, self._channel, greeting)
        except BaseException:
            self.close()
            raise
        self._epoch = greeting.epoch
        self._channel.set_timeout(attempt_timeout(settings.timeout))

    @property
    def is_open(self) -> bool:
        """Any thread may ask, also while another waits for a reply."""
        poll = select.poll()
        try:
            poll.register(self._socket, select.POLLRDHUP)
        except ValueError:  # It has been closed.
            return False
        return self.is_usable and self._epoch >= self._finder.epoch and not poll.poll(0)

    def renew(self, client: int, holdings: Holdings, is_last: bool) -> Renewed:
        try:
            self._channel.send(encode((calls.renew.name, (client, holdings, is_last))))
            return result_of(calls.renew, self._channel.receive())
        except BaseException:
            self.is_usable = False
            raise

    def close(self) -> None:
        if os.getpid() == self._pid:
            # This ends it even if a child that was forked outside Python has a copy.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class LeaseRenewer:
    def __init__(
        self, driver: Driver, settings: Settings, namenode: RpcClient, finder: LeaderFinder
    ) -> None:
        self.client_id = secrets.randbits(63)
        self.running = threading.Lock()
        self._driver = weakref.ref(driver)
        self._settings = settings
        self._namenode = namenode
        self._finder = finder
        self._holders: set[LeaseHolder] = set()
        self._due_at = math.inf
        self._was_used = self._is_stopped = False
        # The lock guards the use of the connection, and the flag its reentry by the same thread.
        self._lock = threading.RLock()
        self._is_reporting = False
        self._connection: _PresenceConnection | None = None

    def hold(self, holder: LeaseHolder) -> None:
        """The part of `add` that never waits. It is enough for as long as this `is_connected`."""
        self._holders.add(holder)
        self._was_used = True
        self._due_at = min(self._due_at, time.monotonic() + holder.interval)
        if not self.running.locked():
            start_thread(self._run)

    def add(self, holder: LeaseHolder, unknown: Holdings | None = None) -> None:
        """Returns once the NameNode watches this client. See `Driver.keep_renewing`."""
        self.hold(holder)
        began, retry = time.monotonic(), None
        while unknown or not self.is_connected:
            try:
                if unknown or threading.get_ident() == threading.main_thread().ident:
                    self._make_known(unknown)
                # The lock's holder is connecting too. It may be the main thread, stopped in a
                # signal handler that waits for this one, so the wait has an end.
                elif self._lock.acquire(timeout=_LOCK_SECONDS):
                    try:
                        self._make_known(None)
                    finally:
                        self._lock.release()
                return
            except OSError as error:
                retry = retry or CallRetry(self._settings.timeout, began)
                server = f"the NameNode at {self._settings.address}"
                time.sleep(retry.pause_after(server, error, give_up=self._is_stopped))

    def stop(self) -> None:
        """In a forked child, this leaves the parent's leases alone."""
        self._is_stopped = True
        if (connection := self._connection) is not None:
            connection.close()

    @property
    def is_connected(self) -> bool:
        return (connection := self._connection) is not None and connection.is_open

    def _make_known(self, unknown: Holdings | None) -> None:
        with self._lock:
            if not self.is_connected:
                self._report()
            elif unknown:
                self._report(only=unknown)

    def _run(self) -> None:
        # The outer loop sees to a holder that was added just as the inner one ended.
        while self._is_wanted and self.running.acquire(blocking=False):
            try:
                while self._step():
                    time.sleep(_LOOK_SECONDS if self._due_at <= 0 else self._seconds_to_sleep)
            finally:
                self.running.release()

    @property
    def _is_wanted(self) -> bool:
        return bool(self._holders or self._connection) and not self._is_stopped

    @property
    def _seconds_to_sleep(self) -> float:
        return min(max(self._due_at - time.monotonic(), 0.001), _LOOK_SECONDS)

    def _step(self) -> bool:
        """Reports if that is due. Returns whether the thread should go on."""
        # A holder's interval shrinks when it has something to hand back.
        for holder in self._holders.copy():
            self._due_at = min(self._due_at, time.monotonic() + holder.interval)
        if time.monotonic() >= self._due_at or not self.is_connected:
            try:
                self._renew()
            except OSError as error:
                log.debug("could not renew leases: %s", error)
                self._due_at = 0
            except Exception:
                log.exception("could not renew leases")
                self._due_at = 0
        return self._is_wanted

    def _renew(self) -> None:
        with self._lock:
            if self._hang_up_if_idle():
                return
            if self.is_connected and time.monotonic() < self._due_at:
                return  # Another thread has just reported.
            holders, replies = self._report()
        if (driver := self._driver()) is not None:
            for holder in holders:
                run(holder.after_renewal(driver, replies))

    def _hang_up_if_idle(self) -> bool:
        """`add` takes no lock, so each thing is first taken away and then checked again."""
        for holder in [holder for holder in self._holders.copy() if not holder.is_needed]:
            self._holders.discard(holder)
            if holder.is_needed:
                self._holders.add(holder)
        was_used, self._was_used = self._was_used, False
        if was_used or self._holders:
            return False
        connection, self._connection = self._connection, None
        if self._holders:
            self._connection = connection
            return False
        if connection is not None:
            connection.close()
        return True

    def _connect(self) -> _PresenceConnection:
        settings, finder = self._settings, self._finder
        dial = functools.partial(_PresenceConnection, settings, self._namenode.cluster, finder)
        return finder.connect(dial, attempt_timeout(settings.timeout))

    def _report(self, only: Holdings | None = None) -> tuple[set[LeaseHolder], list[Renewed]]:
        """Renews all that is held, or only a part. The caller holds the lock."""
        if self._is_reporting or self._is_stopped:
            return set(), []
        old = connection = self._connection
        try:
            self._is_reporting = True
            if connection is None or not connection.is_open:
                connection, only = self._connect(), None
            if only:
                return set(), [connection.renew(self.client_id, only, False)]
            holders = self._holders.copy()
            parts = report_parts(holders)
            replies = [connection.renew(self.client_id, *part) for part in parts]
            # A connection that has gone silent may still be watched, so it is kept until now.
            self._connection, connection = connection, old
            interval = replies[0].lease_seconds / _REPORTS_PER_LEASE
            self._due_at = time.monotonic() + min([interval, *(h.interval for h in holders)])
            return holders, replies
        finally:
            self._is_reporting = False
            if connection is not None and connection is not self._connection:
                connection.close()
            if self._is_stopped:
                self.stop()
