"""Files that are open in a text mode."""

import io
from types import TracebackType

from crail.client.blocking.reader import Reader
from crail.client.blocking.writer import Writer


class TextFile(io.TextIOWrapper):
    """It is published or discarded as its binary file is."""

    def __init__(
        self, file: Reader | Writer, encoding: str | None, errors: str | None, newline: str | None
    ) -> None:
        self._file = file
        try:
            # Many machines share a file, so its encoding must not depend on one's locale.
            super().__init__(file, encoding or "utf-8", errors, newline)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        """Closes the file without publishing it."""
        if isinstance(self._file, Writer):
            self._file.discard()
        self._file.close()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            self._file.__exit__(kind, error, traceback)
        elif not self.closed:
            with self._file:
                self.flush()
