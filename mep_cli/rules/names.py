"""Compares two lists of names, of classes or of shards, each with its own prefix and suffix."""

import re
from collections.abc import Sequence
from itertools import takewhile

Word = int | str


def _shared(lists: Sequence[Sequence[Word]]) -> int:
    """How many words, or letters, they all start with."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))))


def own_words(names: Sequence[str]) -> list[tuple[Word, ...]]:
    """The words and numbers of each name, less those that all start or end with.

    >>> own_words(["p_cat_v1", "p_red_fox_v1"])
    [('cat',), ('red', 'fox')]
    """
    found = (re.findall(r"[0-9]{1,30}|[^\W\d_]+", name.casefold()) for name in names)
    lists: list[list[Word]] = [[int(w) if w.isdecimal() else w for w in words] for words in found]
    start = _shared(lists)
    end = _shared([words[start:][::-1] for words in lists])
    return [tuple(words[start : len(words) - end]) for words in lists]


def own_letters(names: Sequence[str]) -> list[str]:
    """Each name in lower case, less the characters that all start or end with."""
    lower = [name.casefold() for name in names]
    start = _shared(lower)
    end = _shared([name[start:][::-1] for name in lower])
    return [name[start : len(name) - end] for name in lower]
