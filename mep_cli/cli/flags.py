"""Lets a command take its options as the typed groups of `job/options.py`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields
from functools import wraps
from typing import Annotated, Any, NamedTuple, get_args


class Narrowed(NamedTuple):
    """A flag that takes less than its field does."""

    kind: Any
    option: Any
    is_required: bool = False


class Flags(dict[str, Any]):
    """Annotates a group: for each field that the command offers, its `typer.Option`."""

    def only(self, names: str, **others: Any) -> "Flags":
        return Flags({name: self[name] for name in names.split()}, **others)


def _flags_of(group: Any, flags: Flags) -> Iterator[inspect.Parameter]:
    for field in (field for field in fields(group) if field.name in flags):
        flag = flags[field.name]
        kind, option, is_required = (
            flag if isinstance(flag, Narrowed) else (field.type, flag, False)
        )
        default = (
            inspect.Parameter.empty if is_required or field.default is MISSING else field.default
        )
        yield inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=default,
            annotation=Annotated[kind, option],
        )


def flattened(command: Callable[..., int]) -> Callable[..., int]:
    """With a parameter for each flag, as Typer wants them. Their types are those of the fields."""
    signature, groups, flat = inspect.signature(command), {}, list[inspect.Parameter]()
    for name, parameter in signature.parameters.items():
        group, flags = get_args(parameter.annotation)
        if isinstance(flags, Flags):
            groups[name] = group, flags
            flat += _flags_of(group, flags)
        else:
            flat.append(parameter)

    @wraps(command)
    def call(**values: object) -> int:
        made = {
            name: group(**{k: values.pop(k) for k in flags})
            for name, (group, flags) in groups.items()
        }
        return command(**made, **values)

    vars(call)["__signature__"] = signature.replace(parameters=flat)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call
