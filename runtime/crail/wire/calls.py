"""A call is declared once, as a typed stub. Clients, servers and validation all follow from it."""

import functools
import inspect
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar

import pydantic

from crail.wire.errors import ProtocolError, describe

P = ParamSpec("P")
R = TypeVar("R")

# Names one attempt to change something: who asks, and how many changes they have asked for.
CallId = tuple[int, int]


def validator(shape: Any) -> Callable[[object], Any]:
    """A function that returns its argument as a `shape`, or raises pydantic's error."""
    adapter = pydantic.TypeAdapter[Any](shape, config=pydantic.ConfigDict(strict=True))
    return adapter.validator.validate_python


class Call(Generic[P, R]):
    """A request is `(name, arguments)`, followed by a `CallId` if it must take effect once."""

    def __init__(self, stub: Callable[P, R], once: bool) -> None:
        self.name = stub.__name__
        self.once = once
        self._stub = stub

    # The validators are built on first use, so that a short-lived client pays only for its own.
    @functools.cached_property
    def check_arguments(self) -> Callable[[object], tuple[Any, ...]]:
        shapes = tuple(self._hints[name] for name in inspect.signature(self._stub).parameters)
        return validator(tuple[shapes])  # type: ignore[valid-type]

    @functools.cached_property
    def check_result(self) -> Callable[[object], R]:
        return validator(self._hints["return"])

    @functools.cached_property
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
    """Declares a call that is safe to repeat."""
    return Call(stub, once=False)


def call_once(stub: Callable[P, R]) -> Call[P, R]:
    """Declares a call that a server must not carry out twice, however often it is sent."""
    return Call(stub, once=True)


def calls_in(module: ModuleType) -> list[Call[..., Any]]:
    return [value for value in vars(module).values() if isinstance(value, Call)]
