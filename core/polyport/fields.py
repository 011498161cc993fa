"""Dataclass fields that carry their own help text and check, so that an argument and its flag are declared once."""

from collections.abc import Callable
from dataclasses import field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from polyport.errors import PolyportError


class Check(NamedTuple):
    accepts: Callable[[Any], bool]
    expectation: str


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def integer(low: int, high: int = 2**63 - 1) -> Check:
    bounds = f"of at least {low}" if high == 2**63 - 1 else f"from {low} to {high}"
    return Check(lambda value: is_integer(value) and low <= value <= high, f"an integer {bounds}")


def number(low: float, high: float, above_low: bool = False) -> Check:
    def accepts(value: Any) -> bool:
        real = isinstance(value, Real) and not isinstance(value, bool)
        return real and low <= value <= high and not (above_low and value == low)

    bounds = f"above {low:g} and at most {high:g}" if above_low else f"from {low:g} to {high:g}"
    return Check(accepts, f"a number {bounds}")


def one_of(*choices: Any) -> Check:
    return Check(lambda value: value in choices, "one of " + ", ".join(map(str, choices)))


BOOLEAN = Check(lambda value: isinstance(value, bool), "True or False")
TEXT = Check(lambda value: isinstance(value, str), "a string")
SEED = integer(-(2**63), 2**64 - 1)


def option(default: Any, check: Check, help: str | None = None) -> Any:
    """Without a help text, its flag is hidden. None is valid wherever it is the default."""
    return field(default=default, metadata={"check": check, "help": help})


def check_fields(instance: Any, error: type[PolyportError]) -> None:
    for declared in fields(instance):
        if (value := getattr(instance, declared.name)) is declared.default:
            continue
        if not (check := declared.metadata["check"]).accepts(value):
            raise error(f"{declared.name} must be {check.expectation}, not {value!r:.80}")
        if is_integer(value):  # NumPy's integers overflow where Python's do not
            object.__setattr__(instance, declared.name, int(value))
