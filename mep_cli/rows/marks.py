"""How a batch's rows get the marks that tell a kernel their positives."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mep_cli.files.lists import offsets_of
from mep_cli.rows.chunk import Chunk
from mep_cli.rows.read import Aligned
from mep_cli.rows.sides import rows_in
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen

OWNERS = "owners"  # In a batch whose rows were joined from columns: each entry's column.


class Marker:
    """One is made for each reading of the rows. This one serves where a mask, ids or the scores
    themselves say all. Those for labels, groups and qrels have files of their own."""

    counted: Mapping[str, int] = {}  # What a report may say of the rows so far.
    most_named = 0  # The most positives that `named` gives a row.

    def mark(self, batch: Aligned, rows: Lists, sides: dict[str, Lists]) -> None:
        """Gives `sides` the "positions" or a "mask". `rows` has the lengths of the rows."""

    def named(self, sides: Mapping[str, Lists]) -> list[Lists]:
        """Further entries that a shortlist has to hold."""
        return []

    def in_chunk(self, chunk: Chunk, classes: np.ndarray) -> Chunk:
        """`classes` has that of each entry, for each row or for all."""
        return chunk

    def see(self, chunk: Chunk) -> None:
        """It is finished, and about to be used."""

    def check_end(self) -> None:
        """All rows have been read."""

    def check_chunks(self) -> None:
        """All chunks have been used. Those of embeddings are made only then."""


@frozen
class FixedPlaces:
    """Positives that are in the same place in every row."""

    positions: np.ndarray
    owners: tuple[int, ...]  # The joined columns whose entries all are.
    name: str  # Of the scores.
    option: str

    def check(self, widest: int | None) -> None:
        """A short row may lack a position, but some row must have it."""
        if widest and (self.positions >= widest).any():
            raise MepError(
                f"{self.option}: no row of {self.name} has position {self.positions[-1]}, "
                f"since the longest has {widest} entries. Count from 0."
            )


class PlaceMarker(Marker):
    def __init__(self, places: FixedPlaces) -> None:
        self._places, self._widest = places, 0

    def _positions(self, rows: Lists) -> Lists:
        positions = self._places.positions
        self._widest = max(self._widest, int(rows.lengths.max(initial=0)))
        is_there = positions < rows.lengths[:, None]
        if rows.absent is not None:  # So that a null row is invalid, and not skipped.
            is_there |= rows.absent[:, None]
        labels = np.where(is_there, positions, np.int32(-1))
        return Lists(labels.reshape(-1), np.broadcast_to(labels.shape[1], len(rows)))

    def mark(self, batch: Aligned, rows: Lists, sides: dict[str, Lists]) -> None:
        if not self._places.owners:
            sides["positions"] = self._positions(rows)
            return
        owners = rows_in(batch, OWNERS, np.dtype(np.int32))
        mask, labels = np.isin(owners.values, self._places.owners), self._positions(owners)
        places = offsets_of(owners.lengths)[labels.owners()] + labels.values
        mask[places[labels.values >= 0]] = True
        sides["mask"] = replace(owners, values=mask, missing=None)

    def check_end(self) -> None:
        self._places.check(self._widest)


def label_marks(labels: Lists, width: int) -> np.ndarray:
    """A matrix of labels that is padded with -1, or a mask where that is smaller."""
    if labels.lengths.max(initial=0) <= width:
        return labels.padded(filler=-1)
    mask, is_given = np.zeros((len(labels), width), bool), labels.values >= 0
    mask[labels.owners()[is_given], labels.values[is_given]] = True
    return mask
