"""A vector for each class. Its products with embeddings are their scores."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property, partial

import numpy as np

from mep_cli.checks.recomputed import Recomputed
from mep_cli.environment import total_memory
from mep_cli.products.screen import Screen
from mep_cli.products.stack import MOST_HELD, Stack
from mep_cli.rules.dtypes import cast, target_dtype, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.limits import check_classes
from mep_cli.rules.marks import show_shape

_PIECE = 2**20  # Numbers that are checked at a time, so that no second matrix is needed.
_TILE_BYTES = 31 * 2**20  # Up to this size, the C library reuses a tile's memory for the next.
_READERS = 4
_LARGEST_TILE = 2**27  # In bytes.
_GOOD_ROWS = 128  # With fewer rows, a product spends its time reading the class matrix.


def lengths_of(vectors: np.ndarray) -> np.ndarray:
    """As a column of float64. Scaling first keeps the squares in range."""
    with np.errstate(all="ignore"):
        scale = np.abs(vectors).max(axis=1, keepdims=True, initial=0).astype(np.float64)
        scaled = vectors / np.where(scale > 0, scale, 1)
        return scale * np.sqrt(np.einsum("ij,ij->i", scaled, scaled))[:, None]


def quick_lengths(vectors: np.ndarray) -> np.ndarray:
    """Flat. Only those whose squares may be out of range take the slow way."""
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors), dtype=np.float64)
    odd = ~((lengths > 1e-12) & (lengths < np.inf))
    lengths[odd] = lengths_of(vectors[odd])[:, 0]
    return lengths


def precision_for(dtypes: Mapping[str, np.dtype]) -> np.dtype:
    """That of the products of arrays with these names and dtypes."""
    return np.result_type(*(working_dtype(target_dtype(d, name)) for name, d in dtypes.items()))


@contextmanager
def room_for(size: int, name: str) -> Iterator[None]:
    """Refuses a class matrix of `size` bytes that cannot be held: at once, or when that fails."""

    def too_large(there_is: str) -> MepError:
        return MepError(
            f"{name}: is needed whole here, which takes {size / 1e9:,.1f} GB of memory{there_is}. "
            "Use fewer classes or, for project and predict, --device cpu."
        )

    if size > total_memory():
        raise too_large(f" where there are {total_memory() / 1e9:,.1f}")
    try:
        yield
    except MemoryError:
        raise too_large(", which could not be had") from None


@frozen
class ClassMatrix:
    name: str
    vectors: np.ndarray | Stack  # (classes, width), in the precision of the products.
    bias: np.ndarray | None
    is_cosine: bool  # If so, the vectors have length 1.
    longest: float  # The greatest length of a vector.
    scale: float = 1  # What multiplies the scores, by way of the embeddings and the bias.

    @classmethod
    def of(
        cls,
        name: str,
        vectors: np.ndarray | Stack,
        is_cosine: bool,
        bias: tuple[str, np.ndarray] | None,
        scale: float | None = None,
        is_binary: bool = False,
    ) -> "ClassMatrix":
        """For a cosine, `vectors` are scaled in place. `bias` has its name and its values.

        If it `is_binary`, a single vector is that of the second class, and the first scores 0.
        """
        if len(vectors.shape) != 2 or 0 in vectors.shape:
            raise MepError(
                f"{name}: has shape {show_shape(vectors.shape)}. Give a matrix with a vector for "
                "each class."
            )
        check_classes(len(vectors), name)
        checked = None if bias is None else _checked_bias(*bias, len(vectors), scale or 1)
        if is_binary and len(vectors) == 1:
            vectors = np.pad(vectors[:], ((1, 0), (0, 0)))
            checked = None if checked is None else np.pad(checked, (1, 0))
        vectors = vectors[:] if vectors.nbytes <= MOST_HELD else vectors
        lengths, step = np.empty(len(vectors)), max(1, _PIECE // vectors.shape[1])

        def measure(start: int) -> None:
            lengths[start : start + step] = quick_lengths(vectors[start : start + step])

        with ThreadPoolExecutor(_READERS) as pool:
            list((pool.map if len(vectors) > step else map)(measure, range(0, len(vectors), step)))
        lengths[lengths < np.finfo(vectors.dtype).tiny] = 0
        _check_lengths(lengths, name, is_cosine)
        if is_cosine and isinstance(vectors, Stack):
            vectors.scale(0, 1 / lengths)
        elif is_cosine:
            np.divide(vectors[:], lengths[:, None], out=vectors[:])
        longest = 1.0 if is_cosine else float(lengths.max())
        return cls(name, vectors, checked, is_cosine, longest, scale or 1)

    @cached_property
    def offsets(self) -> np.ndarray | None:
        """What is added to the products of `scaled` embeddings."""
        return None if self.bias is None else self.bias * self.scale

    @cached_property
    def screen(self) -> Callable[[float | None], Screen]:
        """For a temperature, if any. All the shards that a process does share its integers."""
        return cache(partial(Screen, self.vectors, self.offsets))

    @property
    def is_held(self) -> bool:
        return isinstance(self.vectors, np.ndarray)

    def whole(self) -> np.ndarray:
        with room_for(self.vectors.nbytes, self.name):
            return self.vectors[:]

    def pieces_of(self, classes: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """The vectors of those rising classes, some at a time, and which of them those are."""
        step = max(1, _PIECE // self.vectors.shape[1])
        for start in np.unique(classes // step * step).tolist():
            here = slice(*np.searchsorted(classes, [start, start + step]))
            yield here, self.vectors[start : start + step][classes[here] - start]

    @np.errstate(all="ignore")
    def multiply(
        self, embeddings: np.ndarray, classes: slice = slice(None), room: np.ndarray | None = None
    ) -> np.ndarray:
        """With those classes. The scores are written to `room`, if that has their shape."""
        start, stop, _ = classes.indices(len(self.vectors))
        shape = len(embeddings), stop - start
        fits = room is not None and room.shape == shape
        scores = room if room is not None and fits else np.empty(shape, self.vectors.dtype)
        step = shape[1] if self.is_held else max(2**11, _PIECE // self.vectors.shape[1])
        for at in range(start, stop, step):
            vectors = self.vectors[at : min(at + step, stop)]
            np.matmul(embeddings, vectors.T, out=scores[:, at - start : at - start + step])
        if self.offsets is not None:
            scores += self.offsets[classes]
        return scores

    def stays_finite(self, embeddings: np.ndarray) -> np.ndarray:
        """For each, whether no sum of its products can overflow."""
        return quick_lengths(embeddings) * self.longest < np.finfo(self.vectors.dtype).max / 2

    @property
    def row_bytes(self) -> int:
        """Of one embedding's scores."""
        return len(self.vectors) * self.vectors.dtype.itemsize

    @property
    def chunk_rows(self) -> int:
        """How many whole rows of scores to solve at a time."""
        return self.tile_rows if self.is_held else max(1, _TILE_BYTES // self.row_bytes)

    @property
    def tile_rows(self) -> int:
        """How many embeddings to multiply with all classes at a time."""
        good = min(_GOOD_ROWS, max(8, self.vectors.shape[1] // 2), _LARGEST_TILE // self.row_bytes)
        return max(_TILE_BYTES // self.row_bytes, good, 1)

    def scaled(self, embeddings: np.ndarray) -> np.ndarray:
        """As they are multiplied."""
        with np.errstate(all="ignore"):
            unit = embeddings / lengths_of(embeddings) if self.is_cosine else embeddings
            unit = cast(unit, self.vectors.dtype)
            return unit if self.scale == 1 else unit * self.scale

    def other_width(self, what: str, width: int | None) -> MepError:
        fix = "Give embeddings and classes of one model."
        if width == len(self.vectors):
            fix = "Transpose that, so that it has a row for each class."
        ours = self.vectors.shape[1]
        return MepError(f"{what} {width} numbers, but those of {self.name} have {ours}. {fix}")

    @np.errstate(all="ignore")
    def recomputed(
        self,
        embeddings: np.ndarray,
        products: np.ndarray,
        columns: np.ndarray | None,
        dtype: np.dtype,
    ) -> Recomputed:
        """What the products may have been in `dtype`, if they were computed in another way.

        Roundings mostly cancel, so that of a sum of n products grows with the root of n. A bound
        for the case that none cancel would be a tenth of a logit in a language model.
        """
        products = cast(products, self.vectors.dtype)  # A wider dtype made them no more exact.
        limits, width = np.finfo(products.dtype), self.vectors.shape[1]
        size = abs(self.scale) * self.longest * (1.0 if self.is_cosine else lengths_of(embeddings))
        error = (2 * width**0.5 + 4) * (float(limits.eps) * size + float(limits.tiny))
        error = np.nan_to_num(np.asarray(error, products.dtype), posinf=0)
        if (bias := self.offsets) is not None:
            bias = bias if columns is None else bias.take(columns, mode="clip")
            error = error + 2 * limits.eps * np.abs(np.nan_to_num(bias, neginf=0))
        return Recomputed.within(error, products, cast(products, dtype))


def _check_lengths(lengths: np.ndarray, name: str, is_cosine: bool) -> None:
    if (wrong := ~np.isfinite(lengths)).any():
        raise MepError(
            f"{name}: the vector of class {wrong.argmax()} has a NaN, a null or an "
            "infinity, which would spoil every row. Mend it."
        )
    if is_cosine and not lengths.all():
        raise MepError(
            f"{name}: the vector of class {lengths.argmin()} is zero, and so has no "
            "cosine with any other. Mend it, or leave that class out."
        )


def _checked_bias(name: str, bias: np.ndarray, classes: int, scale: float) -> np.ndarray:
    if bias.shape not in ((classes,), (classes, 1), (1, classes)):
        raise MepError(
            f"{name}: has shape {show_shape(bias.shape)}. Give one number for each of the "
            f"{classes:,} classes."
        )
    bias = bias.reshape(-1)
    if (wrong := ~(bias * np.sign(scale) < np.inf)).any():  # -inf is how a class is ruled out.
        raise MepError(
            f"{name}: that of class {wrong.argmax()} is NaN, null or an infinity that would win "
            "every row. Mend it."
        )
    return bias
