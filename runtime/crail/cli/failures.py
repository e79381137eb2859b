"""Turns a command's errors into one line on standard error and a documented exit code."""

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


class ExitCode(IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    REFUSED = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


class CommandError(click.ClickException):
    def __init__(self, message: str, code: int = ExitCode.FAILED) -> None:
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
        raise CommandError(error.format_message(), error.exit_code) from None
    except KeyboardInterrupt:
        raise click.exceptions.Exit(ExitCode.INTERRUPTED) from None
    except BrokenPipeError:
        _flush_or_drop_output()
        raise click.exceptions.Exit(ExitCode.PIPE_CLOSED) from None
    except (OSError, ValueError, ImportError, NotImplementedError, MemoryError) as error:
        _flush_or_drop_output()
        raise _command_error(error) from None


def unwind_on_sigterm() -> None:
    """Makes SIGTERM raise SystemExit, so that the command still removes its temporary files."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ExitCode.TERMINATED))


class PathErrors:
    """Lets a command go on to its next path after an error, as cp does, and fail at the end."""

    def __init__(self) -> None:
        self.count = 0

    @contextlib.contextmanager
    def catch(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if is_fatal(error):
                raise
            self.count += 1
            sys.stderr.write(f"Error: {_command_error(error).message}\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.count:
            sys.stdout.flush()
            raise click.exceptions.Exit(ExitCode.FAILED)


def is_fatal(error: Exception) -> bool:
    """Whether the remaining paths would fail too, as when the cluster is full or unreachable."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EPIPE, errno.EPROTO, errno.ENOTSUP
    return _exit_code(error) != ExitCode.FAILED or getattr(error, "errno", None) in codes


def _command_error(error: Exception) -> CommandError:
    # Imported here because it loads pydantic, which would slow down `--version` and `--help`.
    from crail.wire.errors import describe

    return CommandError(describe(error), _exit_code(error))


def _exit_code(error: Exception) -> ExitCode:
    if isinstance(error, TimeoutError | ConnectionRefusedError):
        return ExitCode.UNREACHABLE
    # A refused token names no file. With a filename, the error is a local file's permissions.
    if isinstance(error, PermissionError) and error.errno == errno.EACCES and not error.filename:
        return ExitCode.REFUSED
    return ExitCode.FAILED


def _flush_or_drop_output() -> None:
    """Drops output that cannot be written. Otherwise Python would report it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
