"""A proxy before MinIO, on loopback, that throttles, breaks or delays chosen requests."""

import contextlib
import http.client
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


def operation(method, target):
    query = parse_qs(urlsplit(target).query, keep_blank_values=True)
    if "uploads" in query:
        return "begin" if method == "POST" else "uploads"
    if "uploadId" in query:
        return {"PUT": "part", "POST": "complete", "DELETE": "abort", "GET": "parts"}[method]
    return "list" if "list-type" in query else method.lower()


@dataclass
class Fault:
    """`action` is one of these, or a status with S3's code for it, such as `(503, "SlowDown")`.

    drop         closes the connection, and the bucket hears nothing
    lose         closes the connection once the bucket has answered
    cut          sends half of the answer's body
    trickle      sends the answer's body bit by bit, over two seconds
    hold         keeps the request from the bucket until `release` is set
    hold-answer  keeps the answer from the client until then
    """

    action: object
    operations: tuple
    times: float
    reached: threading.Event = field(default_factory=threading.Event)
    release: threading.Event = field(default_factory=threading.Event)
    statuses: list = field(default_factory=list)
    """What the bucket answered to the requests that met this fault."""


class Proxy:
    def __init__(self, minio):
        self.seen = []  # The operation and path of every request.
        self._faults = []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy, self._server.upstream = self, minio.port
        self._server.socket.listen(256)
        self._server.handle_error = lambda *_: None  # Clients are killed on purpose.
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = minio.environment | {
            "AWS_ENDPOINT_URL": url,
            "FSSPEC_S3_ENDPOINT_URL": url,
        }
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def inject(self, action, *operations, times=1):
        """Without operations, the fault meets every request."""
        fault = Fault(action, operations, times)
        self._faults.append(fault)
        return fault

    def heal(self):
        faults, self._faults = self._faults, []
        for fault in faults:
            fault.release.set()

    def count(self, name):
        return sum(each == name for each, _ in self.seen)

    def close(self):
        self.heal()
        self._server.shutdown()
        self._server.server_close()

    def fault_for(self, name, path):
        with self._lock:
            self.seen.append((name, path))
            for fault in self._faults:
                if fault.times > 0 and (name in fault.operations or not fault.operations):
                    fault.times -= 1
                    return fault
        return Fault(None, (), 0)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = operation(self.command, self.path)
        fault = self.server.proxy.fault_for(name, urlsplit(self.path).path)
        self.close_connection = fault.action in ("drop", "lose", "cut")
        if fault.action not in ("lose", "hold-answer"):
            fault.reached.set()
        if isinstance(fault.action, tuple):
            status, code = fault.action
            text = f"<Error><Code>{code}</Code><Message>Not now.</Message></Error>".encode()
            self.answer(status, [("Content-Length", len(text))], b"" if name == "head" else text)
        elif fault.action != "drop":
            self.forward(body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body, fault):
        if fault.action == "hold":
            fault.release.wait(120)
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        with contextlib.closing(upstream):
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            data = reply.read()
        fault.statuses.append(reply.status)
        fault.reached.set()
        if fault.action == "hold-answer":
            fault.release.wait(120)
        headers = [each for each in reply.getheaders() if each[0] not in _OF_ONE_HOP]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(data)))
        if fault.action == "trickle":
            self.answer(reply.status, headers, b"")
            for part in range(20):
                fault.release.wait(0.1)
                self.wfile.write(data[len(data) * part // 20 : len(data) * (part + 1) // 20])
        elif fault.action != "lose":
            self.answer(
                reply.status, headers, data[: len(data) // 2] if fault.action == "cut" else data
            )

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


_OF_ONE_HOP = "Connection", "Transfer-Encoding"
