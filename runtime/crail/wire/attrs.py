"""The limit on a file's attributes. A client checks it before it writes, and the NameNode after."""

import errno
from collections.abc import Iterable

from crail.wire import limits
from crail.wire.errors import path_error


def check_attrs_size(path: str, attrs: Iterable[tuple[str, bytes | None]]) -> None:
    size = sum(len(key.encode()) + len(value) for key, value in attrs if value is not None)
    if size > limits.ATTRS_BYTES:
        cause = f"attrs may take {limits.ATTRS_BYTES} bytes in all, and these would take {size}"
        raise path_error(errno.E2BIG, path, f"{cause}; keep large values in files")
