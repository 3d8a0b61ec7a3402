"""Finds signs in many lines at once, and the cells between them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mep_cli.formats.arrow.values import from_numpy

QUOTE, LINE_FEED = b'"\n'


def find_signs(data: bytes, signs: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where `data` has any of those bytes, and which it has there."""
    values = np.frombuffer(data, np.uint8)
    is_sign = values == signs[0]
    for sign in signs[1:]:
        is_sign |= values == sign
    places = np.flatnonzero(is_sign)
    return places, values.take(places)


def are_in_quotes(signs: np.ndarray) -> np.ndarray:
    """Whether an odd number of quotes stands at or before each sign."""
    return np.logical_xor.accumulate(signs == QUOTE)


def starts_after(ends: np.ndarray) -> np.ndarray:
    """Of spans that follow each other with one byte between them."""
    return np.concatenate([[0], ends[:-1] + 1])


@dataclass(frozen=True)
class Cells:
    """Strings that stay where they are until some are asked for, so that each is copied once."""

    pool: pa.Array
    places: np.ndarray  # Of each cell in the pool.

    @classmethod
    def of(cls, cells: pa.Array) -> "Cells":
        return cls(cells, np.arange(len(cells)))

    @classmethod
    def between(cls, data: bytes, starts: np.ndarray, ends: np.ndarray) -> "Cells":
        """Spans of UTF-8, which must be in order and must not overlap.

        The pool also holds the gaps between them, and ends with an empty string.
        """
        offsets = np.empty(2 * len(starts) + 2, np.int64)
        offsets[:-2:2], offsets[1:-2:2], offsets[-2:] = starts, ends, len(data)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        pool = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
        return cls(pool, np.arange(0, 2 * len(starts), 2))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, which: slice | np.ndarray) -> "Cells":
        return Cells(self.pool, self.places[which])

    def gathered(self) -> pa.Array:
        return self.pool.take(from_numpy(self.places))

    def replaced(self, where: np.ndarray, others: pa.Array) -> "Cells":
        places = self.places.copy()
        places[where] = np.arange(len(self.pool), len(self.pool) + len(others))
        return Cells(pa.concat_arrays([self.pool, others]), places)


def lines_of(data: bytes) -> pa.Array:
    """Each with the line feed that ends it."""
    offsets = np.concatenate([[0], find_signs(data, b"\n")[0] + 1])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
