"""Active mode: one thread waits on the completion events of all of a group's connections."""

import os
import queue
import select
import threading
from typing import Any

from crail.net import sockets
from crail.net.rdma.verbs import closed_error
from crail.rpc.rdma_channel import RdmaChannel

_POLL_SIZE = 64


class Watch:
    """One connection's completions, on their way from the thread to the caller."""

    def __init__(self, channel: RdmaChannel) -> None:
        self.channel = channel
        self.descriptors = channel.completions.descriptor, channel.events.descriptor
        self.lock = threading.RLock()
        self._arrived: queue.SimpleQueue[list[Any] | OSError] = queue.SimpleQueue()
        self._error: OSError | None = None

    def wait(self) -> list[Any]:
        if self.channel.pair.closed:
            raise closed_error()
        try:
            arrived = self._error or self._arrived.get(timeout=self.channel.timeout)
        except queue.Empty:
            raise sockets.timed_out() from None
        if isinstance(arrived, OSError):
            self._error = arrived
            raise arrived
        return arrived

    def collect(self) -> None:
        completions = self.channel.completions
        with self.lock:
            if completions.closed:
                return
            try:
                ending = self.channel.ending()
                completions.take_event()
                if not completions.armed:
                    completions.arm()
                while batch := completions.poll(_POLL_SIZE):
                    self._arrived.put(batch)
            except OSError as error:
                ending = error
            if ending:
                self._arrived.put(ending)


class CompletionThread:
    """Its thread runs while there is a connection to watch."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watches: dict[int, Watch] = {}
        self._epoll: select.epoll | None = None
        self._stop_event = -1

    def watch(self, channel: RdmaChannel) -> Watch:
        watch = Watch(channel)
        channel.wait = watch.wait
        watch.collect()
        with self._lock:
            epoll = self._epoll or self._start()
            for descriptor in watch.descriptors:
                self._watches[descriptor] = watch
            for descriptor in watch.descriptors:
                epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)
        return watch

    def close(self, watch: Watch) -> None:
        """Closes the connection, at a moment when the thread is not using it."""
        if watch.channel.pair.closed:
            return
        with self._lock:
            for descriptor in watch.descriptors:
                del self._watches[descriptor]
                if self._epoll:
                    self._epoll.unregister(descriptor)
            if not self._watches:
                self._epoll = None
                os.eventfd_write(self._stop_event, 1)
        with watch.lock:
            watch.channel.wait = None
            watch.channel.close()

    def _start(self) -> select.epoll:
        epoll, stop_event = arguments = select.epoll(), os.eventfd(0)
        epoll.register(stop_event, select.EPOLLIN)
        threading.Thread(target=self._run, args=arguments, name="crail-rdma", daemon=True).start()
        # This comes last, or an interrupt could leave an epoll that no thread waits on.
        self._epoll, self._stop_event = arguments
        return epoll

    def _run(self, epoll: select.epoll, stop_event: int) -> None:
        with epoll:
            while True:
                for descriptor, _ in epoll.poll():
                    if descriptor == stop_event:
                        os.close(stop_event)
                        return
                    if watch := self._watches.get(descriptor):
                        watch.collect()
