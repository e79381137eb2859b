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

from crail.local import watchdog
from crail.wire.addresses import Address, parse_address

_START_SECONDS = 300.0
_STOP_SECONDS = 5.0


class Server:
    """One `crail` server command. Its log is kept in a file."""

    def __init__(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        group: int,
        launcher: Sequence[str] = (),
    ) -> None:
        self.role = arguments[0]
        self.log = log
        with log.open("ab") as errors:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-P", "-m", "crail", *arguments],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                process_group=group,
            )

    def wait_until_ready(self, timeout: float = _START_SECONDS) -> Address:
        """Returns the address that it prints when ready, or raises with its last log line."""
        assert self.process.stdout is not None
        poll = select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        with self.process.stdout as output:
            if not poll.poll(timeout * 1000):
                cause = f"the {self.role} was not ready in {timeout:g} s: {self._last_log_line()}"
                raise TimeoutError(errno.ETIMEDOUT, cause)
            if line := output.readline():
                return parse_address(line.decode().strip())
        self.process.wait()
        raise ChildProcessError(errno.ECHILD, f"the {self.role} failed: {self._last_log_line()}")

    def _last_log_line(self) -> str:
        lines = self.log.read_text(errors="replace").splitlines()
        return lines[-1].removeprefix("Error: ") if lines else "it said nothing"


class ProcessGroup:
    """A set of servers. If this process dies, a watchdog kills them and removes `scratch`."""

    def __init__(self, scratch: Path | None) -> None:
        self.servers: list[Server] = []
        self._scratch = scratch
        self._owner = os.getpid()
        script = [sys.executable, "-I", "-S", watchdog.__file__, str(self._owner)]
        self._watchdog = subprocess.Popen(
            [*script, str(scratch)] if scratch else script,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start(
        self,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        launcher: Sequence[str] = (),
    ) -> Server:
        """`launcher` is a command, such as `unshare`, that executes the server in its own place."""
        self.servers.append(Server(arguments, environment, log, self._watchdog.pid, launcher))
        return self.servers[-1]

    def close(self) -> None:
        # A forked child inherits this object, but must leave its parent's servers running.
        if os.getpid() != self._owner or self._watchdog.returncode is not None:
            return
        processes = [server.process for server in self.servers]
        # A clean shutdown matters only if the servers' files are kept.
        if self._scratch is None:
            _terminate(processes)
        for process in processes:
            process.kill()
            process.wait()
            if process.stdout is not None:
                process.stdout.close()
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._watchdog.kill()
        self._watchdog.wait()


def _terminate(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for process in processes:
        # On SIGTERM, the DataNodes would first try to move their blocks to each other.
        process.send_signal(signal.SIGINT)
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return
