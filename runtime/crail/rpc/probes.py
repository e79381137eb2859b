"""A server's HTTP port, which answers /readyz and /metrics."""

import asyncio
import http.server
import logging
from collections.abc import Callable
from typing import Any

from crail.net import sockets
from crail.rpc import metrics
from crail.wire import limits
from crail.wire.addresses import Address

log = logging.getLogger(__name__)


def probe_server(
    address: Address, unready_because: Callable[[], str | None]
) -> http.server.HTTPServer:
    """Call it on the loop that owns the metrics. The result listens, but does not yet serve."""
    loop = asyncio.get_running_loop()

    async def scrape() -> bytes:
        return metrics.scrape()

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = limits.HANDSHAKE_SECONDS

        def do_GET(self) -> None:
            if self.path == "/readyz":
                reason = unready_because()
                self._reply(503 if reason else 200, f"{reason or 'ready'}\n".encode())
            elif self.path == "/metrics":
                scraped = asyncio.run_coroutine_threadsafe(scrape(), loop)
                try:
                    self._reply(200, scraped.result(self.timeout), "; version=0.0.4")
                except TimeoutError:
                    self._reply(503, b"busy\n")
            else:
                self._reply(404, b"there are /readyz and /metrics\n")

        def _reply(self, status: int, body: bytes, version: str = "") -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"text/plain{version}; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            log.debug(format, *args)

    server = http.server.ThreadingHTTPServer(address, Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = sockets.listen(address)
    return server
