"""The native search: an integer product with a proven bound rules out all but a few classes a row.

cpp/screen.h has the bound. This file chooses what makes it tight, and shares out the work.
"""

import ctypes
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple, TypeVar

import numpy as np

from mep_cli.kernels.native import loader
from mep_cli.kernels.native.c_call import usable_cores
from mep_cli.kernels.native.c_entry import address, c_struct, run_here
from mep_cli.products.sought import Found, Sought, Tail
from mep_cli.products.stack import Stack
from mep_cli.rules.dtypes import FLOAT32, aligned_empty

T = TypeVar("T")

_PANEL, _EXACT_COST, _WIDEST = 48, 16, 2**15  # As in cpp/mep.h.
_PLAIN: Final = "C_CONTIGUOUS", "ALIGNED"
_MOST_BALANCE = 2.0**20
_SAMPLE, _RUNS = 512, 16  # So many vectors show where all lie. A file gives them in so many runs.
_TILE = 2**19  # Numbers that a thread takes from a file, or packs, at a time.
_FEWEST_ROWS, _MOST_ROWS = 16, 128  # For one turn of a thread.
# Once the screen has lately given up so many rows, less three for each that it settled, it
# skips so many batches. Then it looks at the vectors afresh.
_MOST_DEBT, _REST = 64, 16


def can_screen(vectors: np.ndarray | Stack) -> bool:
    fits = vectors.dtype == FLOAT32 and vectors.shape[1] <= _WIDEST
    return fits and platform.machine() == "x86_64" and not loader.why_missing()


def _each(work: Callable[[T], None], parts: Sequence[T], threads: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if min(threads, len(parts)) > 1 else map)(work, parts))


def _centre_and_spread(vectors: np.ndarray | Stack) -> tuple[np.ndarray, np.ndarray]:
    """Of each dimension, from a sample without its zero, huge or damaged vectors."""
    step = -(-len(vectors) // _RUNS)
    runs = [vectors[at : at + min(step, _SAMPLE // _RUNS)] for at in range(0, len(vectors), step)]
    squares = np.einsum("ij,ij->i", sample := np.concatenate(runs), sample)
    usable = np.sort(squares[(squares > 0) & (squares < 1e30)])
    if not len(usable):
        return (zeros := np.zeros(sample.shape[1], FLOAT32)), zeros
    sample = sample[(squares > 0) & (squares <= 100 * usable[len(usable) // 2])]
    mean, variance = sample.mean(axis=0), sample.var(axis=0)
    noise = variance.mean() / len(sample)
    # A mean that is only the sample's would swamp the short vectors. And a dimension may vary
    # elsewhere though it does not here.
    return mean * (np.mean(mean**2) > 4 * noise), np.sqrt(variance + noise)


class _Frame(NamedTuple):
    """How both sides are moved before they are rounded. It changes only the speed."""

    row_centre: np.ndarray
    class_centre: np.ndarray
    balance: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, embeddings: np.ndarray, vectors: np.ndarray | Stack) -> "_Frame":
        """Each dimension gets one spread on both sides, and a random sign for the mixing."""
        row_centre, ours = _centre_and_spread(embeddings)
        class_centre, theirs = _centre_and_spread(vectors)
        balance = np.sqrt(theirs / ours) if ours.all() and theirs.all() else np.ones_like(ours)
        balance = np.nan_to_num(balance, nan=1).clip(1 / _MOST_BALANCE, _MOST_BALANCE)
        signs = np.where(np.sin(np.arange(len(ours)) ** 2) < 0, -1, 1)
        return cls(row_centre, class_centre, (balance * signs).astype(FLOAT32))


class _Packed:
    """Consecutive classes, with their integers."""

    def __init__(
        self, screen: "Screen", frame: _Frame, start: int, stop: int, threads: int
    ) -> None:
        vectors = np.require(screen.vectors[start:stop], None, _PLAIN)
        bias = None if screen.bias is None else np.require(screen.bias[start:stop], None, _PLAIN)
        count, width = vectors.shape
        packed = aligned_empty((count + _PANEL) * (2 * width + 24), np.dtype(np.uint8))
        self.vector_path = loader.require().vector_path()  # No other can read its integers.
        self._kept = vectors, bias, frame, packed
        self.struct = c_struct(
            vectors=address(vectors),
            bias=address(bias),
            **{name: address(array) for name, array in frame._asdict().items()},
            packed=address(packed, np.uint8),
            width=width,
            classes=count,
            first=start,
            sharpness=float(screen.sharpness),
        )

        def pack(first: int) -> None:
            ends = first, min(count, first + screen.tile)
            run_here("mep_pack_v1", self.struct, *map(ctypes.c_int64, ends))

        _each(pack, range(0, count, screen.tile), threads)


class _Progress:
    """What a search has found so far. The arrays are those of `mep_search`."""

    def __init__(
        self, sought: Sought, own: np.ndarray, classes: int, floors: np.ndarray | float
    ) -> None:
        count, length = len(sought.embeddings), sought.length
        self.sought, self.own, self._classes = sought, own, classes
        self.ids = np.empty((count, length), np.int32)
        self.scores = np.empty((count, length), FLOAT32)
        self.sizes, self.bars = np.zeros(count, np.int32), np.full(count, floors, FLOAT32)
        # Enough for a start, and for a clump of near copies.
        self.credits = np.full(count, _EXACT_COST * (6 * length + 64 + classes // 256))
        self.errors, self.tails = np.zeros(count, FLOAT32), np.zeros(count)
        self.lowest = np.full(count, np.inf, FLOAT32)

    def search(self, packed: _Packed, rows: slice = slice(None)) -> None:
        sought = self.sought
        struct = c_struct(
            embeddings=address(sought.embeddings[rows]),
            starts=address(sought.starts[rows], np.int64),
            named=address(sought.named, np.int32),
            own=address(self.own),
            ids=address(self.ids[rows], np.int32),
            scores=address(self.scores[rows]),
            sizes=address(self.sizes[rows], np.int32),
            bars=address(self.bars[rows]),
            credits=address(self.credits[rows], np.int64),
            errors=address(self.errors[rows]),
            tails=address(self.tails[rows], np.float64),
            lowest=address(self.lowest[rows] if sought.wants_lowest else None),
            rows=len(self.bars[rows]),
            length=sought.length,
        )
        run_here("mep_search_v1", packed.struct, struct)

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        if (self.sizes < self.sought.length).any():
            is_spare = np.arange(self.sought.length) >= self.sizes[:, None]
            self.ids[is_spare], self.scores[is_spare] = self._classes, -np.inf
        return self.ids, self.scores

    @np.errstate(all="ignore")
    def absorb(self, other: "_Progress", sharpness: float) -> None:
        """It has searched other classes for the same rows."""
        ids, scores = map(np.hstack, zip(self.padded(), other.padded(), strict=True))
        order, length = np.lexsort((ids, -scores)), self.sought.length
        ids, scores = (np.take_along_axis(each, order, 1) for each in (ids, scores))
        bars = np.max([self.bars, other.bars, scores[:, length]], axis=0)
        if sharpness:
            odds = np.column_stack([self.bars, other.bars, scores[:, length:]]) - bars[:, None]
            odds = np.nan_to_num(np.exp2(odds * sharpness, dtype=float))
            self.tails = self.tails * odds[:, 0] + other.tails * odds[:, 1] + odds[:, 2:].sum(1)
        self.ids, self.scores, self.bars = ids[:, :length], scores[:, :length], bars
        self.sizes = np.minimum(self.sizes + other.sizes, length)
        self.errors = np.maximum(self.errors, other.errors)
        self.lowest = np.minimum(self.lowest, other.lowest)


class Screen:
    """A `Search` of float32 classes, which gives up a row that is not finite or defeats the bound.

    With a `temperature` it also sums the tail of each row's softmax, from finer integers.
    """

    def __init__(
        self, vectors: np.ndarray | Stack, bias: np.ndarray | None, temperature: float | None = None
    ) -> None:
        self.vectors, self.bias = vectors, bias
        self.sharpness = 1 / (np.log(2) * temperature) if temperature else 0.0
        self.tile = (_TILE // vectors.shape[1] // _PANEL + 1) * _PANEL
        self._held: _Packed | None = None
        self._rows, self._debt = 0, 0.0
        # Until it has seen so many rows, it gives all up. Packing takes as long as a few products.
        self._worth_it_from = _FEWEST_ROWS if isinstance(vectors, np.ndarray) else 0

    def __call__(self, sought: Sought) -> Found:
        """It rests while it does not pay. That goes by the order of the calls."""
        count = len(sought.embeddings)
        self._rows += count
        if self._rows < self._worth_it_from:
            return self._found(
                _Progress(sought, np.zeros(len(sought.named), FLOAT32), len(self.vectors), np.inf)
            )
        lost = np.count_nonzero((found := self.search(sought, usable_cores())).bar == np.inf)
        self._debt = self._debt / 2 + lost - 3 * (count - lost)
        if self._debt > _MOST_DEBT:
            self._held, self._debt, self._worth_it_from = None, 0, self._rows + _REST * count
        return found

    def search(self, sought: Sought, threads: int, floors: np.ndarray | float = -np.inf) -> Found:
        """Classes below their row's floor are left out, and a floor of +inf gives the row up.

        Once the classes are packed it changes nothing, so several threads may call it.
        """
        sought = sought._replace(embeddings=np.require(sought.embeddings, None, _PLAIN))
        own = np.zeros(len(sought.named), FLOAT32)
        progress = _Progress(sought, own, len(self.vectors), floors)
        search = self._search_file if isinstance(self.vectors, Stack) else self._search_held
        search(progress, threads)
        return self._found(progress)

    def _found(self, progress: _Progress) -> Found:
        tail = None
        if self.sharpness:
            # The errors are bounds, for roundings that all point one way. After the mixing they
            # point anywhere. Even if all the classes share one, this is four of its deviations.
            errors = progress.errors * min(1, 8 / self.vectors.shape[1]) ** 0.5 * self.sharpness
            tail = Tail(progress.tails, np.exp2(errors.clip(0, 99)) - 1)
        return Found(progress.own, *progress.padded(), progress.bars, progress.lowest, tail)

    def pack(self, embeddings: np.ndarray, threads: int) -> _Packed:
        """Those embeddings stand for all that will come."""
        if not (held := self._held) or held.vector_path != loader.require().vector_path():
            frame = _Frame.of(embeddings, self.vectors)
            held = self._held = _Packed(self, frame, 0, len(self.vectors), threads)
        return held

    def _search_held(self, progress: _Progress, threads: int) -> None:
        """Each thread takes some of the rows."""
        packed, count = self.pack(progress.sought.embeddings, threads), len(progress.bars)
        step = _FEWEST_ROWS * -(-count // (_FEWEST_ROWS * threads))
        step = min(step, _MOST_ROWS) if threads > 1 else count
        parts = [slice(start, start + step) for start in range(0, count, step)]
        _each(lambda rows: progress.search(packed, rows), parts, threads)

    def _search_file(self, progress: _Progress, threads: int) -> None:
        """Each thread reads and packs some of the tiles, and searches them at once."""
        frame, classes = _Frame.of(progress.sought.embeddings, self.vectors), len(self.vectors)
        others = [
            _Progress(progress.sought, progress.own, classes, progress.bars)
            for _ in range(threads - 1)
        ]
        starts = iter(range(0, classes, self.tile))

        def search(own: _Progress) -> None:
            for start in starts:
                own.search(_Packed(self, frame, start, start + self.tile, 1))
                if (own.bars == np.inf).all():
                    break

        _each(search, [progress, *others], threads)
        for other in others:
            progress.absorb(other, self.sharpness)
