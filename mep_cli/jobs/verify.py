"""`verify` for a file, a stream or a dataset."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from mep_cli.checks.certificate import judge
from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Sides
from mep_cli.formats.interface import ReadPlan
from mep_cli.jobs.dataset.record import Record
from mep_cli.jobs.dataset.running import Failure, read_all
from mep_cli.jobs.inputs.chunks import Chunk, Chunks
from mep_cli.jobs.inputs.opening import open_arrays
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.stages import Progress, overlapped
from mep_cli.rules.dtypes import FLOATS, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.notes import Note
from mep_cli.rules.rows import Norm
from mep_cli.storage import listing, paths

_WORST = 10
Problem = Literal["invalid", "violating", "not_optimal"]


@dataclass(frozen=True)
class Check:
    margin: float
    norm: Norm = "l2"
    dtype: str | None = None
    keep_invalid: bool = False


@dataclass(frozen=True)
class WrongRow:
    shard: str | None
    row: int
    problem: Problem
    shortfall: float | None


@dataclass
class Report:
    rows: int = 0
    rows_skipped: int = 0
    rows_invalid: int = 0
    rows_violating: int = 0
    rows_not_optimal: int = 0
    worst: list[WrongRow] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def add(self, other: "Report") -> None:
        for name, count in vars(other).items():
            if isinstance(count, int):
                setattr(self, name, getattr(self, name) + count)
        self.notes += other.notes
        worst = self.worst + other.worst
        worst.sort(key=lambda wrong: (wrong.problem != "invalid", -(wrong.shortfall or -1)))
        self.worst = worst[:_WORST]


def _verify_chunk(chunk: Chunk, claim: Claim, shard: str | None) -> Report:
    report = Report()
    for matrix in chunk.matrices:
        count, n = matrix.scores.shape
        verdict = judge(
            matrix.scores,
            matrix.sides.get("scores"),
            Sides.of((count, n), matrix.marks, matrix.where),
            claim,
        )
        flags = verdict.skipped, verdict.invalid, verdict.violating, verdict.not_optimal
        part = Report(count)
        part.rows_skipped, part.rows_invalid, part.rows_violating, part.rows_not_optimal = (
            int(np.count_nonzero(flag)) for flag in flags
        )
        wrong = np.flatnonzero(verdict.violating | verdict.not_optimal)
        badness = np.where(
            verdict.violating[wrong], np.nan_to_num(verdict.shortfall[wrong], nan=np.inf), -1
        )
        for index in wrong[np.argsort(-badness, kind="stable")[:_WORST]]:
            row = chunk.first_row + matrix.row(index)
            if not verdict.violating[index]:
                part.worst.append(WrongRow(shard, row, "not_optimal", None))
            elif verdict.invalid[index]:
                part.worst.append(WrongRow(shard, row, "invalid", None))
            else:
                part.worst.append(
                    WrongRow(shard, row, "violating", float(verdict.shortfall[index]))
                )
        report.add(part)
    return report


def _verify_file(check: Check, sources: Sources, shard: str | None, progress: Progress) -> Report:
    report = Report()
    with open_arrays(sources) as arrays:
        arrays.flatten()
        dtype = FLOATS[check.dtype] if check.dtype else arrays.dtype
        enforced_margin(check.margin, working_dtype(dtype))
        claim = Claim(check.margin, check.norm, dtype, check.keep_invalid)
        chunks = Chunks(arrays, ReadPlan(), arrays.dtype, side_dtype=dtype)
        with overlapped(arrays, chunks, lambda chunk: _verify_chunk(chunk, claim, shard)) as parts:
            for part in parts:
                report.add(part)
                progress(report.rows, arrays.rows)
    report.notes += arrays.notes
    if report.rows_not_optimal:
        report.notes.append(
            Note(
                f"Rows were judged in {check.norm.upper()} and {dtype}. If they were projected "
                "otherwise, say so with --norm and --dtype."
            )
        )
    return report


def _missing_shards(dataset: str) -> list[Failure]:
    record, failures = Record(listing.root_of(dataset)), []
    for shard in record.expected():
        path = os.path.join(record.folder, shard)
        if not paths.exists(path) and listing.would_hold(dataset, path):
            fix = f"Project it with --resume or, if you dropped it, remove {record.path_of(shard)}."
            failures.append(Failure(shard, f"{path}: this shard is missing. {fix}"))
    return failures


def verify_all(sources: Sources, check: Check, progress: Progress) -> tuple[Report, list[Failure]]:
    report = Report()
    failures = read_all(sources, partial(_verify_file, check), report.add, progress)
    if sources.first.is_dataset:
        failures += _missing_shards(sources.first.path)
    return report, failures
