"""`verify`, for a file, a stream or a dataset. It takes the same options as `project` had."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mep_cli.checks.certificate import Verdict
from mep_cli.checks.claim import Claim
from mep_cli.commands.reports import Report, dry_run_report, gather_notes, with_matches
from mep_cli.commands.stages import overlapped
from mep_cli.job.job import Job
from mep_cli.job.options import ClaimOptions, given
from mep_cli.job.parse import check_apart_options, check_margins
from mep_cli.plan.plan import Plan
from mep_cli.plan.sources import Sources
from mep_cli.plan.stored import claim_of, open_stored, results_in
from mep_cli.products.place import Products
from mep_cli.rows.chunk import Batch, Cut
from mep_cli.rows.judge import judge_chunk
from mep_cli.rows.solve import cut_for
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.rules.operation import Operation
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.pairing import locate
from mep_cli.shards.record import check_folder, check_made_alike
from mep_cli.shards.running import read_all

_WORST = 10
_COUNTS = ("rows", "rows_skipped", "rows_invalid", "rows_violating", "rows_not_optimal")
# The metadata that all shards must share. Those of two dtypes keep theirs.
_ALIKE = (
    *("margin", "norm", "move", "bounds", "content"),
    *("sparse", "negatives", "better", "log_probs"),
)


@dataclass
class _Findings:
    counts: Counter[str] = field(default_factory=Counter)
    worst: list[Report] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    claims: set[tuple[float | None, str]] = field(default_factory=set)  # Margins and norms.
    stated: dict[str, dict[str, str]] = field(default_factory=dict)  # The metadata, by the shard.

    def add(self, other: "_Findings") -> None:
        self.counts += other.counts
        self.notes += other.notes
        self.claims |= other.claims
        self.stated |= other.stated
        worst = self.worst + other.worst
        worst.sort(key=lambda wrong: (wrong["problem"] != "invalid", -(wrong["shortfall"] or -1)))
        self.worst = worst[:_WORST]


def _problem(verdict: Verdict, index: int) -> Report:
    flags = {
        "not_optimal": ~verdict.violating,
        "invalid": verdict.invalid,
        "out_of_bounds": verdict.outside,
    }
    problem = next((name for name, flag in flags.items() if flag[index]), "violating")
    shortfall = float(verdict.shortfall[index]) if problem == "violating" else None
    return {"problem": problem, "shortfall": shortfall}


def _verify_batch(claim: Claim, plan: Plan, batch: Batch) -> _Findings:
    found = _Findings(Counter(rows=len(batch.rows)))
    for chunk in batch.chunks:
        verdict = judge_chunk(chunk, claim, plan.classes.matrix, plan.marking.top)
        counts = Counter({key: int(getattr(verdict, key[5:]).sum()) for key in _COUNTS[1:]})
        wrong = np.flatnonzero(verdict.violating | verdict.not_optimal)
        is_short = verdict.violating[wrong] & ~verdict.outside[wrong]
        badness = np.where(is_short, np.nan_to_num(verdict.shortfall[wrong], nan=np.inf), -1)
        worst = [
            {"shard": plan.shard, "row": batch.rows.first_row + int(chunk.rows[index])}
            | _problem(verdict, index)
            for index in wrong[np.argsort(-badness, kind="stable")[:_WORST]]
        ]
        found.add(_Findings(counts, worst))
    return found


def _cut_for(plan: Plan, claim: Claim, margin: float | None) -> Cut:
    """Scores are cast, and get their labels placed, as they did in `project`. Targets never."""
    if results_in(plan) is plan.first:
        return Cut(dtype=plan.inputs.dtype)
    listed = plan.columns.get("sparse_ids")
    size = (listed.shape[-1] or claim.negatives or 1) if listed else 1
    operation = Operation(margin=margin, norm=claim.norm, movement=claim.movement, sparse=size)
    return cut_for(operation, claim.dtype)


def verify_file(options: ClaimOptions, sources: Sources, progress: Progress) -> _Findings:
    with open_stored(options, sources) as plan:
        claim, margin = claim_of(plan, options)
        found, noted = _Findings(claims={(margin, claim.norm)}), results_in(plan).file.metadata
        if plan.shard and (stated := {k: noted[f"mep.{k}"] for k in _ALIKE if f"mep.{k}" in noted}):
            found.stated[plan.shard] = stated
        # In the plain product, so that it checks the screen too.
        batches = plan.batches(_cut_for(plan, claim, margin), products=Products(is_plain=True))
        with overlapped(plan, batches, partial(_verify_batch, claim, plan)) as parts:
            for part in parts:
                found.add(part)
                progress(found.counts["rows"], plan.shapes.rows)
    found.notes += plan.notes
    found.counts.update(batches.marker.counted)
    if found.counts["rows_not_optimal"]:
        judged = f"Rows were judged in {claim.norm.upper()} and {claim.dtype}."
        fix = "say so with --norm and --dtype, and any other option that project had"
        found.notes.append(Note(f"{judged} If they were projected otherwise, {fix}."))
    return found


def _check_options(job: Job, options: ClaimOptions) -> None:
    check_margins([] if options.margin is None else [options.margin], job)
    if not job.has("scores"):
        why = "is for the proof that rows are the nearest. Add --scores, or leave it out."
        refuse(
            why, norm=options.norm, dtype=options.dtype, move=options.move, levels=options.levels
        )
        refuse(
            why, **{name: job.has(name) for name in ("label_scores", "dot", "cosine", "log_probs")}
        )
    named = {name for name in given(options) if getattr(options, name) is not False}
    named |= {*job.sources, *job.settings}
    # Without their scores, sparse targets may be given their own ids.
    check_apart_options(named - {"sparse", "negatives"}, job.spelling)
    check_apart_options(named - {"ids", "by"}, job.spelling)


def _describe_claim(options: ClaimOptions, plan: Plan) -> Report:
    claim, margin = claim_of(plan, options)
    content = "levels" if "levels" in plan.columns else "targets"
    ids = plan.columns.get("sparse_ids")
    found = {"content": content, "dtype": claim.dtype.name, "norm": claim.norm}
    sizes = {"sparse": ids and ids.shape[-1], "negatives": claim.negatives}
    return {"projection": {**found, "margin": margin, **sizes}}


def verify(
    job: Job, options: ClaimOptions, dry_run: bool = False, progress: Progress = no_progress
) -> Report:
    _check_options(job, options)
    sources, found, opened = locate(job), _Findings(), partial(open_stored, options)
    missing = check_folder(sources.first.path) if sources.first.is_dataset else []
    if dry_run and missing:
        raise MepError(missing[0]["error"])
    if dry_run:
        return dry_run_report(sources, partial(_describe_claim, options), opened)
    work = partial(verify_file, options)
    failures, notes = read_all(sources, work, found.add, progress, open_=opened)
    check_made_alike(sources.first.path, found.stated.items())  # A copy may have lost the record.
    counts = found.counts
    claims = found.claims or {(options.margin, options.norm or "l2")}
    margins, norms = (set(each) for each in zip(*claims, strict=True))
    report = {
        "ok": not (counts["rows_violating"] or counts["rows_not_optimal"] or failures or missing),
        "margin": margins.pop() if len(margins) == 1 else None,
        "norm": (norms.pop() if len(norms) == 1 else "mixed") if job.has("scores") else None,
        **{key: counts[key] for key in _COUNTS},
        "worst": found.worst,
        "failures": failures + missing,
        "notes": gather_notes(found.notes + notes, *(counts[key] for key in _COUNTS[:3])),
    }
    return with_matches(report, sources, counts)
