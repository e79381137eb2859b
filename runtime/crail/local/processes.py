"""Server processes that cannot outlive the process that started them."""

import errno
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from crail.local import janitor
from crail.wire.addresses import Address, parse_address

_START_SECONDS = 300.0
_STOP_SECONDS = 5.0


class Server:
    """One `crail` server command. Its log is kept in a file."""

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], log: Path, group: int
    ) -> None:
        self.role = arguments[0]
        self.log = log
        with log.open("ab") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "crail", *arguments],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                process_group=group,
            )

    def wait_until_ready(self, timeout: float = _START_SECONDS) -> Address:
        """A server prints its address when it is ready. If it fails, this raises its last words."""
        assert self.process.stdout is not None
        poll = select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        with self.process.stdout as output:
            if not poll.poll(timeout * 1000):
                cause = f"the {self.role} was not ready in {timeout:g} s: {self._last_words()}"
                raise TimeoutError(errno.ETIMEDOUT, cause)
            if line := output.readline():
                return parse_address(line.decode().strip())
        self.process.wait()
        raise ChildProcessError(errno.ECHILD, f"the {self.role} failed: {self._last_words()}")

    def _last_words(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        return lines[-1].removeprefix("Error: ") if lines else "it said nothing"


class ProcessGroup:
    """If its owner is killed, a janitor ends the servers and removes `scratch`."""

    def __init__(self, scratch: Path | None) -> None:
        self.servers: list[Server] = []
        self._scratch = scratch
        self._owner = os.getpid()
        script = [sys.executable, "-I", "-S", janitor.__file__, str(self._owner)]
        self._janitor = subprocess.Popen(
            [*script, str(scratch)] if scratch else script,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> Server:
        self.servers.append(Server(arguments, environment, log, self._janitor.pid))
        return self.servers[-1]

    def close(self) -> None:
        if os.getpid() != self._owner or self._janitor.returncode is not None:
            return
        processes = [server.process for server in self.servers]
        # Servers whose files are about to go have nothing to put in order.
        if self._scratch is None:
            _ask_to_stop(processes)
        for process in processes:
            process.kill()
            process.wait()
            if process.stdout is not None:
                process.stdout.close()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._janitor.kill()
        self._janitor.wait()


def _ask_to_stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        process.send_signal(signal.SIGTERM)
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return
