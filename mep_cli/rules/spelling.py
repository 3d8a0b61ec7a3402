"""How a message names an option or a whole call: as on the command line, or as in Python."""

import json
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Spelling:
    command: str | None = None  # The subcommand; None in Python.
    # The call that was made, for `retry`: its first argument's two parts, and its options.
    path: str = ""
    name: str | None = None
    given: Mapping[str, object] = field(default_factory=dict)

    def option(self, name: str, value: object = None) -> str:
        if self.command is None:
            shown = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
            return f"{name}=" if value is None else f"{name}={shown}"
        flag = name.replace("_", "-")
        if value is None or isinstance(value, bool):
            return f"--no-{flag}" if value is False else f"--{flag}"
        if isinstance(value, list):  # An option that is repeated.
            return " ".join(self.option(name, each) for each in value)
        values = value if isinstance(value, tuple) else (value,)
        return f"--{flag} {shlex.join(map(str, values))}"

    def column(self, name: str) -> str:
        """What names a column or an array beside the scores."""
        return name if self.command is None else f":{name}"

    def changed(self, drop: Collection[str] = (), **add: object) -> "Spelling":
        kept = {key: value for key, value in self.given.items() if key not in (*drop, *add)}
        return replace(self, given=add | kept)

    def retry(self, name: str | None = None, drop: Collection[str] = (), **add: object) -> str:
        """The call that was made, with another name for its scores, and other options."""
        name = name or self.name
        options = [self.option(*pair) for pair in self.changed(drop, **add).given.items()]
        if self.command is None:
            return f"project_batch({', '.join(['batch', json.dumps(name), *options])})"
        first = self.path
        if name is not None:
            first = f":{name}" if self.path == "-" else f"{self.path}:{name}"
        return " ".join(["mep", self.command, shlex.quote(first), *options])


KEYWORDS = Spelling()
