"""The ids of the classes, and the way from an id to its position."""

from contextlib import suppress
from dataclasses import field
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.dtypes import StringDType

from mep_cli.rows import values
from mep_cli.rows.values import Lists, as_words
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.marks import Terms

UNKNOWN = -2
_STEP = 2**16  # So many ids at a time become Python's strings.


def one_id_each(name: str, given: Lists) -> np.ndarray:
    """Integers, or strings. NumPy's own take a quarter of the memory of Python's."""
    given = values.as_integers(given, Terms(name))
    if given.width not in (1, None) or len(given.values) != len(given) or given.missing is not None:
        raise MepError(f"{name}: is not one id for each class. Give a column with no null.")
    if given.values.dtype.kind in "iu":
        return given.values
    with suppress(ValueError):  # Not all are plain strings.
        return np.array(given.values.tolist(), StringDType(coerce=False))
    return np.array([word or "" for word in as_words(given.values).tolist()], object)


def _hashes(ids: np.ndarray) -> np.ndarray:
    parts = (ids[start : start + _STEP].tolist() for start in range(0, len(ids), _STEP))
    words = chain.from_iterable(parts)
    return np.fromiter(
        map(hash, words if ids.dtype.kind == "T" else map(str, words)), np.int64, len(ids)
    )


@frozen
class ClassIds:
    name: str
    ids: np.ndarray  # Integers or strings, each once.
    # For finding them, as numbers (True) or as the hashes of words: those in order, and whose.
    _sorted: dict[bool, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, name: str, given: Lists) -> "ClassIds":
        return cls(name, one_id_each(name, given)).checked()

    def checked(self) -> "ClassIds":
        keys, order = self._index(are_numbers := self.ids.dtype.kind in "iu")
        repeated = np.maximum(order[1:], order[:-1])[keys[1:] == keys[:-1]]
        empty = np.flatnonzero(False if are_numbers else self.ids == "")
        for at in np.union1d(repeated, empty)[:1]:
            raise MepError(
                f"{self.name}: the id of class {at}, {self.ids[at : at + 1].tolist()[0]!r}, is "
                "empty or is that of another class too. Give each class an id of its own."
            )
        return self

    def _index(self, are_numbers: bool) -> tuple[np.ndarray, np.ndarray]:
        if are_numbers not in self._sorted:
            keys = self.ids if are_numbers else _hashes(self.ids)
            order = np.argsort(keys).astype(np.int32)
            self._sorted[are_numbers] = keys[order], order
        return self._sorted[are_numbers]

    def at(self, positions: np.ndarray | slice) -> np.ndarray:
        """Integers, or Python's strings."""
        ids = self.ids[positions]
        return ids if ids.dtype.kind in "iu" else ids.astype(object)

    @cached_property
    def written_dtype(self) -> np.dtype:
        if self.ids.dtype.kind not in "iu" or self.ids.max(initial=0) >= 2**63:
            return np.dtype(object)
        if self.ids.min(initial=0) < 0:
            raise MepError(f"{self.name}: has ids below 0, which pass for padding. Use others.")
        return np.dtype(np.int64)

    def written(self, positions: np.ndarray) -> np.ndarray:
        """The ids as sparse targets hold them. Position -1 is padding."""
        if self.written_dtype.hasobject:
            return np.where(positions < 0, "", as_words(self.at(positions)))
        return np.where(positions < 0, -1, self.at(positions).astype(np.int64))

    def _in_own_case(self, words: np.ndarray) -> np.ndarray:
        """Each format spells booleans in its own way."""
        own = {str(id_).lower(): id_ for id_ in self.at(slice(3))}
        if own.keys() != {"false", "true"} or len(self.ids) != 2:
            return words
        return np.array([own.get(str(word).lower(), word) for word in words], object)

    def positions(self, labels: np.ndarray) -> np.ndarray:
        """Of the classes that have these ids, or `UNKNOWN`."""
        kinds = {self.ids.dtype.kind, labels.dtype.kind}
        are_numbers = kinds <= {"i", "u"} and np.result_type(self.ids, labels).kind in "iu"
        keys, order = self._index(are_numbers)
        labels = labels if are_numbers else self._in_own_case(as_words(labels))
        places = np.searchsorted(keys, labels if are_numbers else _hashes(labels))
        nearest = order[np.minimum(places, len(keys) - 1)].astype(np.int64)
        theirs = self.ids[nearest] if are_numbers else as_words(self.at(nearest))
        return np.where(theirs == labels, nearest, UNKNOWN)
