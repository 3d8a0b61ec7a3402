"""`verify` for a file, a stream or a dataset."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from mep_cli.checks.certificate import Claim, judge
from mep_cli.checks.extremes import Sides
from mep_cli.jobs.aligning import Aligner
from mep_cli.jobs.datasets import Failure, read_all, root_of, would_hold
from mep_cli.jobs.ledger import Ledger
from mep_cli.jobs.opening import open_inputs
from mep_cli.jobs.overlap import Progress, overlapped
from mep_cli.jobs.pieces import Chunk
from mep_cli.jobs.sources import Inputs
from mep_cli.rules.dtypes import FLOATS, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.rows import Norm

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
    notes: list[str] = field(default_factory=list)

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
    for piece in chunk.pieces:
        count, n = piece.scores.shape
        verdict = judge(
            piece.scores, piece.reference, Sides.of((count, n), piece.marks, piece.where), claim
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
            row = chunk.first_row + piece.row(index)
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


def _verify_file(check: Check, inputs: Inputs, shard: str | None, progress: Progress) -> Report:
    report = Report()
    with open_inputs(inputs) as opened:
        opened.flatten()
        dtype = FLOATS[check.dtype] if check.dtype else opened.dtype
        enforced_margin(check.margin, working_dtype(dtype))
        claim = Claim(check.margin, check.norm, dtype, check.keep_invalid)
        chunks = Aligner(opened, opened.dtype, reference_dtype=dtype)
        with overlapped(opened, chunks, lambda chunk: _verify_chunk(chunk, claim, shard)) as parts:
            for part in parts:
                report.add(part)
                progress(report.rows, opened.rows)
    report.notes += opened.notes
    if report.rows_not_optimal:
        report.notes.append(
            f"Rows were judged in {check.norm.upper()} and {dtype}. If they were projected "
            "otherwise, say so with --norm and --dtype."
        )
    return report


def verify_all(inputs: Inputs, check: Check, progress: Progress) -> tuple[Report, list[Failure]]:
    report, dataset = Report(), inputs.first
    failures = read_all(inputs, partial(_verify_file, check), report.add, progress)
    ledger = Ledger(root_of(dataset))
    for shard in ledger.expected() if dataset.is_dataset else ():
        path = os.path.join(ledger.folder, shard)
        if not os.path.exists(path) and would_hold(dataset, path):
            fix = (
                f"Project it with --resume or, if you dropped it, remove {ledger.record_of(shard)}."
            )
            failures.append(Failure(shard, f"{path}: this shard is missing. {fix}"))
    return report, failures
