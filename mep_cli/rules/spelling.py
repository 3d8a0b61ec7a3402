"""How a message names an option: as a flag of the command line, or as a keyword in Python."""

from enum import Enum


class Spelling(Enum):
    FLAGS = "flags"
    KEYWORDS = "keywords"

    def option(self, name: str, value: object = None) -> str:
        if self is Spelling.KEYWORDS:
            return f"{name}=" if value is None else f"{name}={value!r}".replace("'", '"')
        flag = f"--{name.replace('_', '-')}"
        return flag if value is None else f"{flag} {value}"
