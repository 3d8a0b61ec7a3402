"""What a label or an id that is text stands for. It needs no file, and so holds for all formats."""

import ast
import re
import unicodedata
from contextlib import suppress

# In any letter case, these are nulls among numbers.
NULLS = ("", "null", "none", "na", "n/a", "#n/a", "<na>", "-", "?", "\\n")
# As R, pandas, spreadsheets and databases write a null among words too.
PRINTED_NULLS = ("NA", "<NA>", "nan", "NaN", "N/A", "#N/A", "NULL", "null", "\\N")

_WHOLE = re.compile(r"[-+]?((0|[1-9][0-9]{0,17})(\.0*)?|[0-9]\.[0-9]+e\+(0[0-9]|1[0-4]))")
_FRACTION = re.compile(r"[-+]?([0-9]*\.[0-9]+(e[-+]?[0-9]+)?|[0-9]e-[0-9]+)")
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_STRINGS = re.compile(rf"[\[({{]\s*(?:(?:{_STRING}|np\.str_\({_STRING}\))[\s,]*)+[\])}}]")
_INTEGER = r"np\.u?int[0-9]+\((-?[0-9]+)\)"
_INTEGERS = re.compile(rf"[\[({{](?:{_INTEGER}[\s,]*)+[\])}}]")
_ENCLOSED = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*)\)", re.DOTALL)


def is_null(word: str) -> bool:
    """Among numbers."""
    return word.strip().lower() in (*NULLS, "nan")


def whole_number(word: str) -> int | None:
    """7 for "7", "+7" and "7.0". With a zero before it, as in 007, it is a name.

    >>> whole_number("+1"), whole_number("007"), whole_number("1.5")
    (1, None, None)
    """
    if not (found := _WHOLE.fullmatch(word.strip().replace("\N{MINUS SIGN}", "-"))):
        return None
    if found[2]:
        return int(found[0].partition(".")[0])
    return int(number) if (number := float(found[0])).is_integer() else None


def is_fraction(word: str) -> bool:
    return bool(_FRACTION.fullmatch(word.strip())) and whole_number(word) is None


def printed_words(text: str) -> list[str] | None:
    """Those of a list, a tuple or a set of strings or of NumPy's integers, as it is printed.

    >>> printed_words("['cat' 'dog']"), printed_words("[cat]")
    (['cat', 'dog'], None)
    """
    if _INTEGERS.fullmatch(text):
        return re.findall(_INTEGER, text)
    if _STRINGS.fullmatch(text):
        with suppress(ValueError, SyntaxError):
            return list(map(ast.literal_eval, re.findall(_STRING, text)))
    return None


def parts_of(word: str) -> list[str]:
    """The labels in one that joins several.

    >>> parts_of("cat, dog|owl"), parts_of("{cat,dog}")
    (['cat', 'dog', 'owl'], ['cat', 'dog'])
    """
    enclosed = _ENCLOSED.fullmatch(word.strip())
    inside = "".join(enclosed.groups("")) if enclosed else word
    return [part.strip() for part in re.split(r"[,;|]", inside) if part.strip()]


def folded(word: str) -> str:
    """The same for words that differ in letter case, outer spaces or Unicode form alone."""
    return unicodedata.normalize("NFKC", word).casefold().strip()


def is_blurred(token: object) -> bool:
    """Whether other tokens may print like it, as do those that are part of a character."""
    return isinstance(token, str) and (not token or "\N{REPLACEMENT CHARACTER}" in token)
