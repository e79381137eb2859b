"""How a command fails: with one line that names the cause, and an exit code that sorts it."""

import contextlib
import errno
import os
import signal
import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import Self

import click

from crail.cli.output import printable


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    REFUSED = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


class Failure(click.ClickException):
    def __init__(self, message: str, code: int = Exit.FAILED) -> None:
        super().__init__(printable(message))
        self.exit_code = code  # type: ignore[misc]


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.ClickException as error:
        raise Failure(error.format_message(), error.exit_code) from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(Exit.INTERRUPTED) from None
    except BrokenPipeError:
        _settle_output()
        raise click.exceptions.Exit(Exit.PIPE_CLOSED) from None
    except (OSError, ValueError, ImportError, NotImplementedError, MemoryError) as error:
        _settle_output()
        raise _failure(error) from None


def unwind_on_sigterm() -> None:
    """Ended in this way, a command still clears away what it has begun."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Exit.TERMINATED))


class Problems:
    """Lets a command go on to its next path after an error, as cp does, and fail at the end."""

    def __init__(self) -> None:
        self.count = 0

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if concerns_every_path(error):
                raise
            self.count += 1
            sys.stderr.write(f"Error: {_failure(error).message}\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.count:
            sys.stdout.flush()
            raise click.exceptions.Exit(Exit.FAILED)


def concerns_every_path(error: Exception) -> bool:
    codes = errno.ENOSPC, errno.EDQUOT, errno.EPIPE, errno.EPROTO, errno.ENOTSUP
    return _exit_code(error) != Exit.FAILED or getattr(error, "errno", None) in codes


def _failure(error: Exception) -> Failure:
    from crail.wire.errors import describe  # It loads pydantic, which `--version` can do without.

    return Failure(describe(error), _exit_code(error))


def _exit_code(error: Exception) -> Exit:
    if isinstance(error, TimeoutError | ConnectionRefusedError):
        return Exit.UNREACHABLE
    # With a file's name it is the local system that refuses.
    if isinstance(error, PermissionError) and error.errno == errno.EACCES and not error.filename:
        return Exit.REFUSED
    return Exit.FAILED


def _settle_output() -> None:
    """Output that cannot be written is dropped, or Python would complain of it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
