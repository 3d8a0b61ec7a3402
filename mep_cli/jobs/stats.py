"""`stats` for a file, a stream or a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mep_cli.checks.extremes import Extremes, Sides
from mep_cli.checks.gaps import LADDER, Gaps
from mep_cli.jobs.aligning import Aligner
from mep_cli.jobs.datasets import Failure, read_all
from mep_cli.jobs.opening import open_inputs
from mep_cli.jobs.overlap import Progress, overlapped
from mep_cli.jobs.pieces import Chunk, Piece
from mep_cli.jobs.sources import Inputs
from mep_cli.rules.dtypes import working_dtype

_WORST = 10


@dataclass(frozen=True)
class LowRow:
    shard: str | None
    row: int
    gap: float
    positive: int  # The columns of the least positive and of the greatest negative.
    negative: int


@dataclass
class Stats:
    gaps: Gaps
    rows: int = 0
    rows_skipped: int = 0
    rows_invalid: int = 0
    worst: list[LowRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def empty(cls, margins: Sequence[float]) -> "Stats":
        return cls(Gaps(tuple(sorted(set(margins))) or LADDER))

    def add(self, other: "Stats") -> None:
        self.gaps.merge(other.gaps)
        self.rows += other.rows
        self.rows_skipped += other.rows_skipped
        self.rows_invalid += other.rows_invalid
        self.worst = sorted(self.worst + other.worst, key=lambda low: low.gap)[:_WORST]
        self.notes += other.notes


def _measure(chunk: Chunk, piece: Piece, margins: Sequence[float], shard: str | None) -> Stats:
    count, n = piece.scores.shape
    sides = Sides.of((count, n), piece.marks, piece.where)
    with np.errstate(all="ignore"):
        seen = Extremes.of(piece.scores, sides, working_dtype(piece.scores.dtype))
    gaps, errors = seen.gap()
    counted = np.flatnonzero(~seen.skipped & ~seen.invalid)
    stats = Stats.empty(margins)
    stats.rows, stats.rows_skipped, stats.rows_invalid = (
        count,
        int(seen.skipped.sum()),
        int(seen.invalid.sum()),
    )
    stats.gaps.add(gaps[counted], errors[counted])
    counted = counted[gaps[counted] < np.inf]
    if len(counted) > _WORST:
        counted = counted[gaps[counted] <= np.partition(gaps[counted], _WORST)[_WORST]]
    for index in counted[np.argsort(gaps[counted], kind="stable")[:_WORST]]:
        columns = sides.positives_of(index)
        row = chunk.first_row + piece.row(index)
        positive, negative = (
            columns[piece.scores[index, columns].argmin()],
            seen.negatives[index].argmax(),
        )
        stats.worst.append(LowRow(shard, row, float(gaps[index]), int(positive), int(negative)))
    return stats


def _stats_file(
    margins: Sequence[float], inputs: Inputs, shard: str | None, progress: Progress
) -> Stats:
    def measure(chunk: Chunk) -> list[Stats]:
        return [_measure(chunk, piece, margins, shard) for piece in chunk.pieces]

    stats = Stats.empty(margins)
    with open_inputs(inputs) as opened:
        opened.flatten()
        with overlapped(opened, Aligner(opened, opened.dtype), measure) as results:
            for parts in results:
                for part in parts:
                    stats.add(part)
                progress(stats.rows, opened.rows)
    stats.notes += opened.notes
    return stats


def stats_all(
    inputs: Inputs, margins: Sequence[float], progress: Progress
) -> tuple[Stats, list[Failure]]:
    stats = Stats.empty(margins)
    return stats, read_all(inputs, partial(_stats_file, margins), stats.add, progress)
