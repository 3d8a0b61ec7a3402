"""How a message names an option: as on the command line, or as in Python."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mep_cli.rules.errors import shortened

_MOST_LISTED = 12


@dataclass(frozen=True)
class Spelling:
    command: str | None = None  # The subcommand; None in Python.
    given: Mapping[str, object] = field(default_factory=dict)  # The options that were typed.

    def option(self, name: str, value: object = None) -> str:
        if self.command is None:
            shown = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
            return f"{name}=" if value is None else f"{name}={shown}"
        flag = f"--{name.replace('_', '-')}"
        return flag if value is None or value is True else f"{flag} {value}"


KEYWORDS = Spelling()


def listed(names: Sequence[object]) -> str:
    """What a file holds, for a message. Of many, the first few and the last.

    >>> listed(["a", "b"])
    "'a', 'b'"
    """
    shown = [shortened(repr(name), 200) for name in (*names[:_MOST_LISTED], *names[-1:])]
    if len(names) <= _MOST_LISTED + 1:
        return ", ".join(shown[: len(names)])
    return f"{', '.join(shown[:-1])} and {len(names) - _MOST_LISTED:,} more, up to {shown[-1]}"
