"""Tells a mount's process about the programs of its pod, which it cannot see for itself.

It needs that to tell which `close` ends a write; see `crail.mount.processes`. It asks the plugin
over a socket, and learns a yes or a no about that pod's threads alone. While no plugin runs, every
answer is no, and so every close publishes.
"""

import contextlib
import socket
import threading
from pathlib import Path

from crail.mount.processes import MOST_DESCRIPTORS, LocalProcesses
from crail_csi.pods import Pod

_WAIT_SECONDS = 2
_MOST_QUESTION_BYTES = 512
_YES, _NO = b"y", b"n"


class InspectorClient:
    """The mount's side. A question is a word and numbers, on a connection of its own."""

    def __init__(self, path: str) -> None:
        self._path = path

    def is_bystander(self, closer: int, writers: tuple[int, ...]) -> bool:
        return self._ask("is_bystander", closer, *writers)

    def has_open(self, thread: int, inode: int, descriptors: int) -> bool:
        return self._ask("has_open", thread, inode, descriptors)

    def _ask(self, *words: str | int) -> bool:
        with contextlib.suppress(OSError), _new_socket() as plugin:
            plugin.settimeout(_WAIT_SECONDS)
            plugin.connect(self._path)
            plugin.send(" ".join(map(str, words)).encode())
            return plugin.recv(1) == _YES
        return False


class Inspector:
    """The plugin's side, which answers on a thread of its own until it is closed."""

    def __init__(self, pod: Pod, path: Path) -> None:
        self._pod, self._processes = pod, LocalProcesses()
        self._is_closed = threading.Event()
        self._listener = _new_socket()
        path.unlink(missing_ok=True)
        self._listener.bind(str(path))
        path.chmod(0o666)
        self._listener.listen()
        threading.Thread(target=self._serve, name="inspector", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        # This wakes the thread, unless that has just closed the socket.
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def answer(self, question: bytes) -> bool:
        """The question is not trusted, since the process that asks talks to any server."""
        word, *rest = question.split(b" ")
        if not all(map(bytes.isdigit, rest)):
            return False
        match word, [int(number) for number in rest]:
            case b"is_bystander", [closer, *writers] if writers:
                are_ours = all(map(self._pod.has_thread, writers))
                return are_ours and self._processes.is_bystander(closer, tuple(writers))
            case b"has_open", [thread, inode, descriptors] if self._pod.has_thread(thread):
                return self._processes.has_open(thread, inode, min(descriptors, MOST_DESCRIPTORS))
        return False

    def _serve(self) -> None:
        with self._listener:
            while not self._is_closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:
                    self._is_closed.wait(_WAIT_SECONDS)
                    continue
                with connection, contextlib.suppress(OSError):
                    connection.settimeout(_WAIT_SECONDS)
                    question = connection.recv(_MOST_QUESTION_BYTES)
                    connection.send(_YES if self.answer(question) else _NO)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
