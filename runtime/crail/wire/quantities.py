"""Amounts as Kubernetes spells them, and sizes as people type them."""

import math
import re
from fractions import Fraction

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {letter: 1000**power for power, letter in enumerate("kMGTPE", 1)}
_FRACTIONAL = {letter: Fraction(1, 1000**power) for power, letter in enumerate("mun", 1)}
_QUANTITY_UNITS: dict[str, int | Fraction] = {"": 1, **_BINARY, **_DECIMAL, **_FRACTIONAL}
_SIZE_UNITS = {"": 1} | {unit.lower(): scale for unit, scale in (_BINARY | _DECIMAL).items()}

_NUMBER = r"(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
_QUANTITY = re.compile(rf"([+-]?{_NUMBER})(?:[eE]([+-]?[0-9]{{1,3}})|([A-Za-z]{{0,2}}))")
_SIZE = re.compile(rf"({_NUMBER}) ?([kmgtpe]i?|)b?")


def parse_quantity(quantity: str | int | float) -> Fraction:
    """The exact value of a Kubernetes quantity, such as `100m`, `2.85Gi` or `1e3`."""
    match = _QUANTITY.fullmatch(str(quantity))
    if match and match[2]:
        return Fraction(match[1]) * Fraction(10) ** int(match[2])
    if match and match[3] in _QUANTITY_UNITS:
        return Fraction(match[1]) * _QUANTITY_UNITS[match[3]]
    raise ValueError(f"{quantity!r} is not a Kubernetes quantity, such as 500m, 2 or 4Gi")


def parse_size(size: str | int) -> int:
    """Bytes in `4096`, `1.5Gi`, `4GiB` or `4g`. A unit without `i` is a power of 1000."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match:
        raise ValueError(f"{size!r} is not a size; write bytes, or a unit as in 512Mi or 4Gi")
    number = Fraction(match[1])
    if number.denominator > 1 and not match[2]:
        raise ValueError(f"{size!r} is not a size, since bytes are whole; add a unit, as in 1.5Gi")
    return math.ceil(number * _SIZE_UNITS[match[2]])


def format_size(size: int) -> str:
    """A size for people to read, to one decimal: `1.5Gi`."""
    for unit, scale in reversed(_BINARY.items()):
        if abs(size) >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + unit
    return str(size)
