"""Built-in errors, and how they cross the wire."""

import errno
import os

import pydantic

WireError = tuple[str, int | None, str, str | None]

_KINDS = (ValueError, TypeError, KeyError, NotImplementedError)
EXPECTED = (OSError, *_KINDS)


class ProtocolError(OSError):
    """The peer sent something that this protocol does not allow."""

    def __init__(self, cause: str) -> None:
        super().__init__(errno.EPROTO, cause)

    def __reduce__(self) -> tuple[type["ProtocolError"], tuple[str | None]]:
        return ProtocolError, (self.strerror,)


def path_error(code: int, path: str, cause: str | None = None) -> OSError:
    """The built-in error for `code`, with the path as its filename."""
    return OSError(code, cause or os.strerror(code), path)


def describe(error: BaseException) -> str:
    """One line on what went wrong, without Python's decoration."""
    if isinstance(error, pydantic.ValidationError):
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(str(part) for part in first["loc"])
        return f"{where}: {first['msg']}" if where else first["msg"]
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def to_wire(error: Exception) -> WireError:
    if isinstance(error, OSError):
        filename = None if error.filename is None else str(error.filename)
        code = error.errno or (errno.ETIMEDOUT if isinstance(error, TimeoutError) else errno.EIO)
        return "OSError", code, error.strerror or str(error), filename
    for kind in _KINDS:
        if isinstance(error, kind):
            text = str(error.args[0]) if kind is KeyError and error.args else describe(error)
            return kind.__name__, None, text, None
    return "OSError", errno.EIO, f"the server failed with {error!r}; see its log", None


def from_wire(error: object) -> Exception:
    match error:
        case ("OSError", int(code), str(text), None):
            return OSError(code, text)
        case ("OSError", int(code), str(text), str(filename)):
            return OSError(code, text, filename)
        case (str(name), None, str(text), None):
            for kind in _KINDS:
                if kind.__name__ == name:
                    return kind(text)
    return ProtocolError("the server sent a malformed error")
