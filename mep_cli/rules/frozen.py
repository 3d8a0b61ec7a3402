"""A dataclass that is quick to define, since a small run spends its time on imports."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def frozen(kind: type[T]) -> type[T]:
    """It has no `==` and no `repr` of its own. Python would compile each, and write a docstring."""
    kind.__doc__ = kind.__doc__ or kind.__name__
    return dataclass(frozen=True, eq=False, repr=False)(kind)
