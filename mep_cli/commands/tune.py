"""`tune`: from judged queries to a corpus that ranks their documents higher."""

import time
from collections import Counter
from collections.abc import Callable
from itertools import chain

import numpy as np
from numpy.dtypes import StringDType
from scipy.sparse import csr_array

from mep_cli.checks import ranks
from mep_cli.commands.heads import Coder, Gathered, looking_up, named_rows, tools_for
from mep_cli.commands.reports import Report, dry_run_report, gather_notes, with_matches
from mep_cli.commands.tuned_corpus import TunedCorpus, check_is_stored
from mep_cli.heads import tune as tuning
from mep_cli.heads.corpus import Corpus, Queries
from mep_cli.job.job import Job
from mep_cli.job.options import OutputOptions, RunOptions, TuneOptions
from mep_cli.plan.classes import Classes
from mep_cli.plan.plan import Plan
from mep_cli.plan.sources import Sources
from mep_cli.products.matrix import ClassMatrix, lengths_of
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rows.doubts import Doubts
from mep_cli.rows.matches import QrelsMarker, check_own_best
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.qrels import Qrels
from mep_cli.shards.pairing import locate
from mep_cli.shards.splits import check_one_split


def _corpus_of(plan: Plan) -> ClassMatrix:
    matrix = plan.classes.matrix
    assert matrix
    if plan.head:
        raise MepError(f"{matrix.name}: is a fitted head, and no corpus. Fit or repair it instead.")
    if matrix.bias is not None:
        raise MepError(
            f"{matrix.name}: has the bias {plan.classes.names['bias']}, which tune cannot follow. "
            "If your scores lack it, add --no-bias."
        )
    return matrix


def _graded(queries: list[str], qrels: Qrels, ids: ClassIds) -> tuple[csr_array, np.ndarray]:
    """The gains of the documents that are there, and each query's ideal, as in `stats`."""
    gains = [qrels.gains(query) or {} for query in queries]
    rows = np.arange(len(gains)).repeat(list(map(len, gains)))
    columns = ids.positions(np.array([*chain(*gains)], object))
    grades, is_there = np.array([*chain(*(own.values() for own in gains))], float), columns >= 0
    cells, shape = (rows[is_there], columns[is_there]), (len(gains), len(ids.ids))
    ideals = np.array([ranks.ideal_gain(own.values()) for own in gains])
    return csr_array((grades[is_there], cells), shape), ideals


def _later_id_first(ids: ClassIds) -> Callable[[np.ndarray], np.ndarray]:
    return lambda at: -np.argsort(np.argsort(ids.ids[at].astype(StringDType())))


class _Gathering:
    """Those that have a positive in the corpus."""

    def __init__(self, sources: Sources, progress: Progress) -> None:
        self._qrels = sources.qrels
        self.rows, self.counted, self.classes = Gathered(), Counter[str](), Classes()
        self._ids: list[str] = []
        self.notes = self.rows.read(sources, self._coding, progress)
        if not len(self.rows.vectors):
            raise MepError(
                f"{sources.job.first.typed}: no query has a positive, so there is nothing to learn."
            )

    def _coding(self, plan: Plan, doubts: Doubts | None) -> Coder:
        self.classes, matrix = plan.classes, _corpus_of(plan)
        marker = plan.marking.start(doubts)
        if not isinstance(marker, QrelsMarker):
            return looking_up(plan, doubts, len(matrix.vectors))

        def positions(given: Lists) -> Lists:
            sides: dict[str, Lists] = {}
            marker.mark_queries(given, sides)
            self._ids += sides["queries"].values[sides["positions"].lengths > 0].tolist()
            return sides["positions"]

        def check_end() -> None:
            marker.check_end()
            self.counted.update(marker.counted)

        return Coder(positions, check_end)

    def _unit(self) -> np.ndarray:
        values = self.rows.vectors.whole()
        lengths = lengths_of(values)
        if zero := named_rows(self.rows.origins(np.flatnonzero(lengths == 0).tolist())):
            raise MepError(f"a query that is zero ranks nothing: {zero}. Mend or remove that.")
        return np.divide(values, lengths, out=np.empty_like(values))

    def judged(self, documents: int, ignores_own: bool) -> tuple[Queries, np.ndarray]:
        """And for each query, the negative that has its id, or else a number below 0."""
        positives, qrels, ids = (
            self.rows.labels(np.arange(documents)),
            self._qrels,
            self.classes.ids,
        )
        own = none = np.full(len(positives.sizes), -1)
        if qrels and ids:
            gains, ideals = _graded(self._ids, qrels, ids)
            is_rival = [query not in qrels.positives[query] for query in self._ids]
            own = np.where(is_rival, ids.positions(np.array(self._ids, object)), -1)
            tie_order = _later_id_first(ids)
        else:
            ones = np.ones(len(positives.ids))
            gains = csr_array((ones, positives.ids, positives.starts), (len(none), documents))
            ideals, tie_order = ranks.ideal_of_ones(positives.sizes), np.asarray
        ignored = own if ignores_own else none
        return Queries(self._unit(), positives, gains, ideals, ignored, tie_order), own


def _of_held_out(tuned: tuning.Tuned) -> Report:
    ndcgs, report = tuned.trial.ndcgs, {}
    for prefix, own in (("", ndcgs), ("unshared_", ndcgs[:, tuned.trial.is_unshared])):
        report[f"rows_{prefix}held_out"] = count = own.shape[1]
        report[f"{prefix}ndcg_before"] = float(own[0].mean()) if count else None
        report[f"{prefix}ndcg_after"] = float(own[tuned.strength].mean()) if count else None
    return report | {"ndcg_by_strength": ndcgs.mean(axis=1).tolist() if ndcgs.size else []}


def _was_tuned(classes: Classes, name: str) -> list[Note]:
    noted, (keys,) = classes.files[0].metadata, classes.keys.values()
    if noted.get("mep.content") != "tuned" or noted.get("mep.name") not in keys:
        return []
    return [
        Note(
            f"{name}: was tuned before. If that was on these queries, it has seen the held-out "
            "ones, and both figures are too high."
        )
    ]


def tune(
    job: Job,
    options: TuneOptions,
    asked: OutputOptions,
    run: RunOptions,
    all_splits: bool = False,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started, sources = time.perf_counter(), locate(job)
    check_is_stored(sources)
    check_one_split(sources.first, all_splits)

    def describe(plan: Plan) -> Report:
        _corpus_of(plan)
        return {"output": TunedCorpus(sources, plan.classes, asked, options.moved_only).described}

    if dry_run:
        return dry_run_report(sources, describe)
    tools, ran_on, notes = tools_for(run, progress)
    queries = _Gathering(sources, progress)
    output = TunedCorpus(sources, queries.classes, asked, options.moved_only)
    matrix, own_id = queries.classes.matrix, job.settings.get("own_id")
    assert matrix
    with output.place() as place:
        judged, own = queries.judged(len(matrix.vectors), own_id == "ignore")
        corpus = Corpus(matrix, judged, tools, options.seed)
        if sources.qrels and not own_id:
            check_own_best(corpus.count_best(own), len(own), sources.qrels, job.spelling)
        tuned = tuning.tune(
            corpus, judged, queries.rows.keys, options.strength, tools, options.seed
        )
        del corpus
        notes += queries.notes + _was_tuned(queries.classes, matrix.name)
        notes += output.write(place, tuned.documents, tuned.directions, progress)
    report = {
        "input": job.first.typed,
        "corpus": matrix.name,
        "output": output.path,
        "rows": len(own) + queries.rows.skipped,
        "rows_skipped": queries.rows.skipped,
        "documents": len(matrix.vectors),
        "documents_moved": output.moved,
        "strength": tuned.strength,
        **_of_held_out(tuned),
        **ran_on,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(notes, 0, 0, 0),
    }
    return with_matches(report, sources, queries.counted)
