"""Work that a thread does ahead of its caller."""

import contextlib
import threading
from collections.abc import Callable


class Errand:
    """Work that can be repeated. If its thread fails or cannot start, `finish` does it instead.

    An executor would not do: it takes no work once Python has begun to exit, when files close.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._thread: threading.Thread | None = None
        self._done = False

    def start(self) -> None:
        thread = threading.Thread(target=self._try, name="crail-h5-errand", daemon=True)
        with contextlib.suppress(RuntimeError):
            thread.start()
            self._thread = thread

    def wait(self) -> None:
        """Afterwards its thread touches nothing, whether or not the work is done."""
        if self._thread:
            self._thread.join()

    def finish(self) -> None:
        self.wait()
        if not self._done:
            self._work()
            self._done = True

    def _try(self) -> None:
        with contextlib.suppress(Exception):
            self._work()
            self._done = True
