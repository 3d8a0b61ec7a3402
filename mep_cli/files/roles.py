"""What a column is read as, and what it holds."""

from typing import Literal

# It says which columns can be meant, and how text is parsed.
Role = Literal[
    "scores",  # Text gives float64.
    "numbers",  # Floats that are not a row's scores, such as margins.
    "mask",  # Booleans, or 0 and 1. Text gives float64.
    "labels",  # Numbers (text gives float64), or strings if most are words.
    "names",  # Labels of classes that have ids. They are read as those are.
    "words",  # Labels that text gives as strings, whatever they look like.
    "ids",  # Integers, kept exactly, or strings. In lists too.
    "keys",  # One value a line, which is only compared. Text gives its cells' strings.
    # Of a whole text, which is then expected to be one of these:
    "qrels",
    "run",
    "list",  # One name a line.
]
LABEL_ROLES: tuple[Role, ...] = ("labels", "names", "words")
ID_ROLES: tuple[Role, ...] = ("names", "words", "ids")
Kind = Literal["float", "int", "bool", "list", "text", "index", "null", "other"]
