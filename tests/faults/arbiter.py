"""The real arbiter's file, behind a link that a test can break for one NameNode at a time."""

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

from crail.namenode.replication.arbiter import FileArbiter

PLUGIN = f"{__name__}:DistantArbiter"
# Requests are lost; or they take effect and their replies are lost; or swaps land after the mend.
BREAKS = ("requests", "replies", "late")


@contextlib.contextmanager
def broken(link, how):
    """`link` is the path that the NameNode has in CRAIL_TEST_LINK."""
    link.symlink_to(how)
    yield
    link.unlink()


class DistantArbiter(FileArbiter):
    def __init__(self, path):
        super().__init__(Path(path))
        self._link = os.environ["CRAIL_TEST_LINK"]
        self._file = FileArbiter(Path(path))

    def read(self):
        if self._break() == "requests":
            raise _no_answer()
        return self._file.read()

    def swap(self, version, text):
        match self._break():
            case None:
                return self._file.swap(version, text)
            case "replies":
                self._file.swap(version, text)
            case "late":
                threading.Thread(target=self._swap_late, args=(version, text), daemon=True).start()
        raise _no_answer()

    def _swap_late(self, version, text):
        while self._break():
            time.sleep(0.3)
        self._file.swap(version, text)

    def _break(self):
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(self._link)


def _no_answer():
    return TimeoutError(errno.ETIMEDOUT, "no answer")
