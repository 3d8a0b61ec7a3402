"""What a view is, and how several make one."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from mep_cli.files.results import Result
from mep_cli.rows.chunk import Batch, Chunk, Cut
from mep_cli.rows.read import Aligned
from mep_cli.rules.marks import Shape
from mep_cli.rules.movement import Movement

# How an array may be cut into batches: between any two rows, between its stored lines, or never.
Cuts = Literal["rows", "lines", "nowhere"]


class Unfolding(NamedTuple):
    """A batch's results, on their way to the writer."""

    results: Sequence[Result]
    columns: Sequence[pa.Array]  # One for each of those.
    carried: Sequence[pa.RecordBatch]


class View:
    """This one changes nothing. Each of the others overrides what its layout needs.

    A layout that arranges values folds batches, and unfolds their columns of results. One that
    changes values does so for each chunk, whose marks are known by then.
    """

    says: str  # For `--dry-run`.
    cuts: Cuts = "rows"
    goes_on: str | None = None  # What may go on from one batch to the next.

    @property
    def noted(self) -> dict[str, str]:
        """What the metadata of results says of it."""
        return {}

    def shape(self, use: str, stored: Shape) -> Shape:
        """That of an input once it is folded."""
        return stored

    def stored_shape(self, by_row: Shape) -> Shape:
        """That of results which have a width of their own, once they are unfolded."""
        return by_row

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        return batches

    def unfold(self, batch: Batch, out: Unfolding) -> Unfolding:
        return out

    def movement(self, asked: Movement) -> Movement:
        """As it applies to folded chunks."""
        return asked

    def fold_chunk(self, chunk: Chunk, cut: Cut) -> Chunk:
        return chunk

    def unfold_chunk(self, results: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
        """The targets of those scores or, without any, each row's floor and ceiling."""
        return results


class Chain(View):
    """It folds with each in turn, and unfolds the other way."""

    def __init__(self, views: Iterable[View] = ()) -> None:
        self.views = tuple(views)
        self.cuts = max(
            (view.cuts for view in self.views), key=get_args(Cuts).index, default="rows"
        )
        self.goes_on = next(filter(None, (view.goes_on for view in self.views)), None)

    @property
    def noted(self) -> dict[str, str]:
        return {key: value for view in self.views for key, value in view.noted.items()}

    def shape(self, use: str, stored: Shape) -> Shape:
        return reduce(lambda shape, view: view.shape(use, shape), self.views, stored)

    def stored_shape(self, by_row: Shape) -> Shape:
        return reduce(lambda shape, view: view.stored_shape(shape), self.views[::-1], by_row)

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        return reduce(lambda folded, view: view.fold(folded), self.views, batches)

    def unfold(self, batch: Batch, out: Unfolding) -> Unfolding:
        return reduce(lambda out, view: view.unfold(batch, out), self.views[::-1], out)

    def movement(self, asked: Movement) -> Movement:
        return reduce(lambda movement, view: view.movement(movement), self.views, asked)

    def fold_chunk(self, chunk: Chunk, cut: Cut) -> Chunk:
        return reduce(lambda folded, view: view.fold_chunk(folded, cut), self.views, chunk)

    def unfold_chunk(self, results: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
        return reduce(lambda out, view: view.unfold_chunk(out, scores), self.views[::-1], results)
