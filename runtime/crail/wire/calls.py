"""A call is declared once, as a typed stub. Clients, servers and validation all follow from it."""

import enum
import inspect
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import pydantic

from crail.wire.errors import ProtocolError, describe
from crail.wire.lazy import cached_attribute

P = ParamSpec("P")
R = TypeVar("R")

# Names one change that a client wants: the sender's random id, and its count of changes so far.
CallId = tuple[int, int]


class Kind(enum.Enum):
    """What a call does with the server's stored state, which decides how it is retried and held."""

    SESSION = "It neither shows nor changes any, so it never waits for the journal."
    READ = "It shows some."
    UPDATE = "It may change some, and is safe to repeat."
    UPDATE_ONCE = "It may change some, and must take effect once however often it is sent."


def validator(shape: Any) -> Callable[[object], Any]:
    """A function that returns its argument as a `shape`, or raises pydantic's error."""
    adapter = pydantic.TypeAdapter[Any](shape, config=pydantic.ConfigDict(strict=True))
    return adapter.validator.validate_python


class Call(Generic[P, R]):
    """A request is `(name, arguments)`, followed by a `CallId` if it must take effect once.

    An update that `uses_reserve` is served even when the journal's disk is all but full, because
    it frees room or keeps the cluster running. One that is `always_synced` is on the disk before
    it is answered, whatever the server's `--sync` says.
    """

    def __init__(
        self,
        stub: Callable[P, R],
        kind: Kind,
        uses_reserve: bool = False,
        always_synced: bool = False,
    ) -> None:
        self.name = stub.__name__
        self.kind = kind
        self.once = kind is Kind.UPDATE_ONCE
        self.uses_reserve = uses_reserve
        self.always_synced = always_synced
        self._stub = stub

    # The validators are built on first use, so that a short-lived client pays only for its own.
    @cached_attribute
    def check_arguments(self) -> Callable[[object], tuple[Any, ...]]:
        shapes = tuple(self._hints[name] for name in inspect.signature(self._stub).parameters)
        return validator(tuple[shapes])  # type: ignore[valid-type]

    @cached_attribute
    def check_result(self) -> Callable[[object], R]:
        return validator(self._hints["return"])

    @cached_attribute
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self._stub, include_extras=True)

    def bad_arguments(self, error: pydantic.ValidationError) -> ValueError:
        names = list(inspect.signature(self._stub).parameters)
        position, _, cause = describe(error).partition(": ")
        index, dot, inner = position.partition(".")
        if not index.isdigit():
            return ValueError(f"{self.name} takes ({', '.join(names)})")
        return ValueError(f"{self.name}: bad {names[int(index)]}{dot}{inner}: {cause}")

    def bad_result(self, error: pydantic.ValidationError) -> ProtocolError:
        return ProtocolError(f"malformed reply to {self.name}: {describe(error)}")


def call(stub: Callable[P, R]) -> Call[P, R]:
    """Declares a call that is safe to repeat, and that writes nothing to the server's journal."""
    return Call(stub, Kind.READ)


def session_call(stub: Callable[P, R]) -> Call[P, R]:
    """Declares a call that keeps a session or lease alive, which a slow disk must not delay."""
    return Call(stub, Kind.SESSION)


def update(
    *, once: bool, uses_reserve: bool = False, always_synced: bool = False
) -> Callable[[Callable[P, R]], Call[P, R]]:
    """Declares a call that may write to the journal. Without `once` it must be safe to repeat."""
    kind = Kind.UPDATE_ONCE if once else Kind.UPDATE
    return lambda stub: Call(stub, kind, uses_reserve, always_synced)


def calls_in(*modules: ModuleType) -> list[Call[..., Any]]:
    return [each for module in modules for each in vars(module).values() if isinstance(each, Call)]
