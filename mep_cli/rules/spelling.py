"""How a message names an option: as on the command line, or as in Python."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from mep_cli.rules.errors import MepError, shortened

_MOST_LISTED = 12


@dataclass(frozen=True)
class Spelling:
    is_python: bool = False

    def option(self, name: str, value: object = None) -> str:
        if self.is_python:
            shown = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
            return f"{name}=" if value is None else f"{name}={shown}"
        flag = f"--{name.replace('_', '-')}"
        value = " ".join(map(str, value)) if isinstance(value, tuple) else value
        return flag if value is None or value is True else f"{flag} {value}"


FLAGS, KEYWORDS = Spelling(), Spelling(is_python=True)


def listed(names: Sequence[object]) -> str:
    """What a file holds, for a message. Of many, the first few and the last.

    >>> listed(["a", "b"])
    "'a', 'b'"
    """
    shown = [shortened(repr(name), 200) for name in (*names[:_MOST_LISTED], *names[-1:])]
    if len(names) <= _MOST_LISTED + 1:
        return ", ".join(shown[: len(names)])
    return f"{', '.join(shown[:-1])} and {len(names) - _MOST_LISTED:,} more, up to {shown[-1]}"


def refuse(why: str, **flags: object) -> None:
    """Those that were given. No flag is accepted and then ignored."""
    for name, value in flags.items():
        if value is not None and value is not False:
            raise MepError(f"{FLAGS.option(name)} {why}")
