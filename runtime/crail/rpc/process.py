"""What every server does alike: its event loop, signals, readiness and exit."""

import asyncio
import contextlib
import logging
import resource
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from crail.net.awaited import in_thread
from crail.rpc.probes import probe_server
from crail.wire.addresses import Address

log = logging.getLogger(__name__)


class _Stopped(Exception):
    """The server was told to stop before it had started."""


class ServerProcess:
    """Handed to a server's main coroutine. Its methods may be called from any thread."""

    def __init__(self) -> None:
        self.unready_because: str | None = "starting"
        self._loop = asyncio.get_running_loop()
        self._stop: asyncio.Future[None] = self._loop.create_future()
        self._announced = False
        # Blocking work to do between a first SIGTERM and the end, while the server goes on serving.
        self.before_exit: Callable[[], None] | None = None

    def ready(self, address: Address | str) -> None:
        """The first time, this prints the address, which is how a parent process learns it."""
        self.unready_because = None
        if not self._announced:
            self._announced = True
            print(address, flush=True)

    def unready(self, reason: str) -> None:
        if reason != self.unready_because:
            log.warning("not ready: %s", reason)
        self.unready_because = reason

    def stop(self, error: BaseException | None = None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended already.
            self._loop.call_soon_threadsafe(self._settle, error)

    def terminate(self) -> None:
        work, self.before_exit = self.before_exit, None
        if work is None:
            self.stop()
            return

        def finish() -> None:
            work()
            self.stop()

        self.thread("exit", finish)

    async def stopped(self) -> None:
        """Returns when the server should end, or raises the error that ends it."""
        await self._stop

    def thread(self, name: str, work: Callable[[], None]) -> None:
        """Runs work that the server cannot do without: if it fails, so does the server."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.stop(error)

        threading.Thread(target=run, name=name, daemon=True).start()

    async def wait_for(self, work: Callable[[], None]) -> None:
        """Runs a blocking step of the start in a thread. A signal meanwhile ends the server."""
        step = in_thread(work)
        await asyncio.wait([step, self._stop], return_when=asyncio.FIRST_COMPLETED)
        if self._stop.done():
            step.cancel()
            self._stop.result()
            raise _Stopped
        step.result()

    def task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """As `thread`, for a coroutine. Call it on the loop, and keep the task."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():
                self._settle(task.exception())

        task = self._loop.create_task(work)
        task.add_done_callback(ended)
        return task

    def _settle(self, error: BaseException | None) -> None:
        if self._stop.done():
            return
        self.unready_because = "stopping"
        if error is None:
            self._stop.set_result(None)
        else:
            self._stop.set_exception(error)


def run(
    main: Callable[[ServerProcess], Coroutine[Any, Any, None]], http: Address | None = None
) -> None:
    """Runs a server until SIGTERM or SIGINT. `http` is where it answers /readyz and /metrics."""

    async def serve() -> None:
        process = ServerProcess()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, process.terminate)
        loop.add_signal_handler(signal.SIGINT, process.stop)
        with contextlib.ExitStack() as stack, contextlib.suppress(_Stopped):
            if http:
                server = stack.enter_context(probe_server(http, lambda: process.unready_because))
                process.thread("http", lambda: server.serve_forever(poll_interval=0.2))
                stack.callback(server.shutdown)
            await main(process)

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(serve())
