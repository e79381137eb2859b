"""The rules for attributes. A client checks their size before it writes, and the NameNode after."""

import errno
from collections.abc import Iterable

from crail.wire import limits
from crail.wire.errors import path_error

# A mount keeps times in this attribute. They would go stale, so the NameNode removes it when a
# file's content or a directory's names change, unless that same change sets it.
TIMES = "posix.times"


def check_attrs_size(path: str, attrs: Iterable[tuple[str, bytes | None]]) -> None:
    size = sum(len(key.encode()) + len(value) for key, value in attrs if value is not None)
    if size > limits.ATTRS_BYTES:
        cause = f"attrs may take {limits.ATTRS_BYTES} bytes in all, and these would take {size}"
        raise path_error(errno.E2BIG, path, f"{cause}; keep large values in files")
