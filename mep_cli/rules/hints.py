"""What the user can say of how files are to be read, where their content leaves doubt."""

from dataclasses import dataclass
from typing import Literal

from mep_cli.rules.errors import MepError

Quote = Literal["double", "none"]
Integers = Literal["values", "float16", "bfloat16", "bits"]
LabelsAre = Literal["positions", "names", "lists"]
OwnId = Literal["ignore", "keep"]

DELIMITERS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}


@dataclass(frozen=True, kw_only=True)
class Hints:
    """None is what was not said."""

    header: bool | None = None
    delimiter: str | None = None
    quote: Quote | None = None
    encoding: str | None = None  # Of text that has no byte-order mark.
    no_end_marker: bool = False  # Whether an Arrow stream may lack it.
    footer: int | None = None  # The lines at the end of a text that are no rows.
    pair_by_position: bool | None = None  # True even where names or ids speak against it.
    integers: Integers | None = None  # What scores and vectors of 8 or 16 bits stand for.


def parse_delimiter(argument: str | None) -> str | None:
    if argument is None:
        return None
    delimiter = {**DELIMITERS, "\\t": "\t"}.get(argument, argument)
    if (
        len(delimiter) != 1
        or not delimiter.isascii()
        or delimiter.isalnum()
        or delimiter in '"\r\n.+-[]#'
    ):
        raise MepError(
            f"--delimiter {argument}: give one of {', '.join(DELIMITERS)}, or one ASCII character "
            "that cannot be part of a number, a list or a comment."
        )
    return delimiter
