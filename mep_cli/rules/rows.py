"""What can become of a row."""

from enum import IntEnum
from numbers import Integral
from typing import Any, Literal

from mep_cli.rules.errors import MepError

Norm = Literal["l2", "l1"]


class Status(IntEnum):
    MEETS = 0
    MOVED = 1
    SKIPPED = 2  # No positive, or no negative.
    INVALID = 3


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise MepError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_norm(norm: str) -> None:
    check_choice("norm", norm, ("l2", "l1"))


def check_count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise MepError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)
