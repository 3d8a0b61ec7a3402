"""What names tell: of a column of ids, and in lists of classes or shards that have affixes."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product, takewhile

from mep_cli.rules.words import folded

Word = int | str

_ID_NAME = re.compile(
    r"(?i:(.*[_ .-])?(id|uid|uuid|guid|qid|key|name|file|filename|path))|.*[a-z]I[dD]"
)


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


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


def numbers_in(names: Sequence[str]) -> list[int]:
    """The number of each name, if they differ in nothing else. Otherwise none.

    >>> numbers_in(["class_1", "class_2"]), numbers_in(["p_-1", "p_1"]), numbers_in(["top1", "b"])
    ([1, 2], [-1, 1], [])
    """
    # A minus that follows a letter or a digit is a hyphen.
    lists = [re.split(r"((?:(?<![^\W_])-)?[0-9]{1,18})", name.casefold()) for name in names]
    if len(names) < 2 or len(set(map(len, lists))) > 1:
        return []
    differing = [at for at, parts in enumerate(zip(*lists, strict=True)) if len(set(parts)) > 1]
    if len(differing) != 1 or differing[0] % 2 == 0:
        return []
    numbers = [int(parts[differing[0]]) for parts in lists]
    return numbers if len(set(numbers)) == len(numbers) else []


def own_letters(names: Sequence[str]) -> list[str]:
    """Each name in lower case, less the characters that all start or end with."""
    lower = [name.casefold() for name in names]
    start = _shared(lower)
    end = _shared([name[start:][::-1] for name in lower])
    return [name[start : len(name) - end] for name in lower]


def by_own_words(names: Sequence[str]) -> dict[tuple[str, ...], int]:
    """The place of each name, under its `words_in` with or without those that all share.

    >>> by_own_words(["prob_cat", "prob_dog"])[words_in("Dog")]
    1
    """
    lists = list(map(words_in, names))
    start = _shared(lists)
    end = _shared([words[start:][::-1] for words in lists])
    found: dict[tuple[str, ...], int] = {}
    for first, last in product(range(start + 1), range(end + 1)):
        shortened = [words[first : len(words) - last] for words in lists]
        counts = Counter(shortened)
        found |= {words: at for at, words in enumerate(shortened) if words and counts[words] == 1}
    return found


def words_in(name: str) -> tuple[str, ...]:
    """A minus before a number is its sign, unless it follows a letter or a digit."""
    words = re.split(r"[\s_.:()]+|(?<=[^\W_])-|(?<=[a-z])(?=[A-Z0-9])", name)
    return tuple(folded(word) for word in words if word)
