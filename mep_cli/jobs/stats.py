"""`stats` for a file, a stream or a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mep_cli.checks.extremes import Extremes, Sides
from mep_cli.checks.gaps import LADDER, Gaps
from mep_cli.formats.interface import ReadPlan
from mep_cli.jobs.dataset.running import Failure, read_all
from mep_cli.jobs.inputs.chunks import Chunk, Chunks
from mep_cli.jobs.inputs.matrices import Matrix
from mep_cli.jobs.inputs.opening import open_arrays
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.stages import Progress, overlapped
from mep_cli.rules.dtypes import working_dtype
from mep_cli.rules.notes import Note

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
    notes: list[Note] = field(default_factory=list)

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


def _measure(chunk: Chunk, matrix: Matrix, margins: Sequence[float], shard: str | None) -> Stats:
    count, n = matrix.scores.shape
    sides = Sides.of((count, n), matrix.marks, matrix.where)
    with np.errstate(all="ignore"):
        seen = Extremes.of(matrix.scores, sides, working_dtype(matrix.scores.dtype))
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
        row = chunk.first_row + matrix.row(index)
        positive, negative = (
            columns[matrix.scores[index, columns].argmin()],
            seen.negatives[index].argmax(),
        )
        stats.worst.append(LowRow(shard, row, float(gaps[index]), int(positive), int(negative)))
    return stats


def _stats_file(
    margins: Sequence[float], sources: Sources, shard: str | None, progress: Progress
) -> Stats:
    def measure(chunk: Chunk) -> list[Stats]:
        return [_measure(chunk, matrix, margins, shard) for matrix in chunk.matrices]

    stats = Stats.empty(margins)
    with open_arrays(sources) as arrays:
        arrays.flatten()
        with overlapped(arrays, Chunks(arrays, ReadPlan(), arrays.dtype), measure) as results:
            for parts in results:
                for part in parts:
                    stats.add(part)
                progress(stats.rows, arrays.rows)
    stats.notes += arrays.notes
    return stats


def stats_all(
    sources: Sources, margins: Sequence[float], progress: Progress
) -> tuple[Stats, list[Failure]]:
    stats = Stats.empty(margins)
    return stats, read_all(sources, partial(_stats_file, margins), stats.add, progress)
