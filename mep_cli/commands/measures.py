"""The measures that `stats` leads with: of ranks, of classes and of tags."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mep_cli.checks import ranks
from mep_cli.checks.extremes import Extremes, Marked
from mep_cli.checks.ranks import DEPTH, Hits, Ranking
from mep_cli.checks.tally import Tally
from mep_cli.commands.reports import Report
from mep_cli.commands.row_table import class_names
from mep_cli.job.job import Job
from mep_cli.plan.plan import Plan
from mep_cli.plan.sources import Sources
from mep_cli.rows.chunk import Chunk
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rows.values import as_words
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.qrels import Qrels


def has_ranks(job: Job) -> bool:
    return any(map(job.has, ("labels", "mask", "qrels")))


def has_classes(plan: Plan, sources: Sources) -> bool:
    """Whether an entry's position is one class in all rows."""
    has_own = sources.qrels or plan.first.is_joined or plan.columns.keys() & {"ids", "by"}
    return has_ranks(sources.job) and not has_own


@dataclass
class Measures:
    ranking: Ranking = field(default_factory=Ranking)
    tally: Tally = field(default_factory=Tally)
    names: ClassIds | None = None
    has_several: bool = False  # Whether a row that has no tags has several labels.
    sets: int = 0  # Of tags.
    sets_right: int = 0

    def merge(self, other: "Measures") -> None:
        self.ranking.merge(other.ranking)
        self.tally.merge(other.tally)
        self.names, self.has_several = (
            other.names or self.names,
            self.has_several or other.has_several,
        )
        self.sets, self.sets_right = self.sets + other.sets, self.sets_right + other.sets_right

    def report(self) -> Report:
        report: Report = self.ranking.means() if self.ranking.rows else {}
        f1 = self.tally.by_class()["f1"]
        if self.sets:
            # As in scikit-learn, a tag counts even if no row has it or is given it.
            macro_f1, right = float(np.nan_to_num(f1).mean()), self.sets_right / self.sets
            return {
                "micro_f1": self.tally.micro_f1,
                "macro_f1": macro_f1,
                "sets_right": right,
            } | report
        has_f1 = not (self.has_several or np.isnan(f1).all())
        return report | {"macro_f1": float(np.nanmean(f1))} if has_f1 else report


class _Rows:
    """Of one chunk."""

    def __init__(self, chunk: Chunk, marked: Marked, seen: Extremes) -> None:
        self.chunk, self.marked, self.seen, count = chunk, marked, seen, len(chunk.rows)
        self.owners, self.places = np.divmod(marked.positives, marked.shape[1])
        self.found = np.bincount(self.owners, minlength=count)  # Of its positives.
        self.takes_part = (
            np.ones(count, bool) if chunk.takes_part is None else chunk.takes_part[:, 0]
        )
        self.has_nan = np.isnan(seen.highest) | np.isnan(seen.lowest)
        self.unseen: dict[int, list] = {}  # The labels of some rows.
        if chunk.unseen is not None:
            has_any = np.not_equal(chunk.unseen[:, 0], np.array(None)) & self.takes_part
            for row in np.flatnonzero(has_any).tolist():
                self.unseen[row] = [
                    each for each in dict.fromkeys(chunk.unseen[row]) if each is not None
                ]
        self.lacking = np.zeros(count, int)
        self.lacking[list(self.unseen)] = list(map(len, self.unseen.values()))

    def classes_at(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return places if self.chunk.columns is None else self.chunk.columns[rows, places]

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """With -inf for the entries that take no part."""
        scores, where = self.chunk.scores[rows].astype(self.seen.negatives.dtype), self.marked.where
        return scores if where is None else np.where(where[rows], scores, -np.inf)

    def leading(self, chosen: np.ndarray, tie_order: Callable) -> tuple[np.ndarray, ...]:
        """As `leading_entries`, of the `chosen` rows that are valid."""
        own = np.flatnonzero(chosen & ~self.seen.invalid & ~self.has_nan)
        rows, places, found = ranks.leading_entries(
            self.scores(own), lambda r, p: tie_order(own[r], p)
        )
        return own[rows], places, found

    def rivals(self, rows: np.ndarray) -> np.ndarray:
        """The classes of their highest negatives."""
        negatives = self.seen.negatives
        are_most = 2 * len(rows) > len(negatives)  # Then a copy of them would cost more.
        places = negatives.argmax(axis=1)[rows] if are_most else negatives[rows].argmax(axis=1)
        return self.classes_at(rows, places)

    def are_positive(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.marked.mask()[rows, places]


@frozen
class Measuring:
    plan: Plan
    qrels: Qrels | None
    has_classes: bool
    wants_table: bool  # That of `--classes`.

    def add(self, measures: Measures, chunk: Chunk, marked: Marked, seen: Extremes) -> None:
        rows, head = _Rows(chunk, marked, seen), self.plan.head
        if self.qrels:
            self._rank_by_qrels(measures.ranking, rows, self.qrels)
            return
        is_first = _rank_by_labels(measures.ranking, rows)
        if self.has_classes:
            measures.names = class_names(self.plan)
            measures.tally.widen(self.plan.inputs.width or 0)
            for labels in rows.unseen.values():
                measures.tally.unseen.update(labels)
            if head and head.has_tags:
                self._count_tags(measures, rows)
            else:
                self._count_classes(measures, rows, is_first)

    def _documents(self, chunk: Chunk, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        if chunk.ids is not None:
            return as_words(chunk.ids[rows, places])
        ids = self.plan.classes.ids
        assert ids
        return as_words(ids.at(places if chunk.columns is None else chunk.columns[rows, places]))

    def _rank_by_qrels(self, ranking: Ranking, own: _Rows, qrels: Qrels) -> None:
        """A query counts if it was judged at all, and the later id wins a tie."""
        assert own.chunk.queries is not None
        queries = own.chunk.queries[:, 0].tolist()
        gains = list(map(qrels.gains, queries))
        is_judged = np.array([each is not None for each in gains]) & own.takes_part
        ranking.rows += int(is_judged.sum())
        if own.chunk.stands_in:
            return
        documents = partial(self._documents, own.chunk)

        def later_first(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
            return -np.unique(documents(rows, places).astype(str), return_inverse=True)[1]

        rows, places, found = own.leading(is_judged, later_first)
        pairs = zip(rows.tolist(), documents(rows, places).tolist(), strict=True)
        gained = np.array([(gains[row] or {}).get(document, 0) for row, document in pairs], float)
        ranking.add(
            Hits(rows, found, own.are_positive(rows, places), gained),
            np.array([len(qrels.positives.get(query, ())) for query in queries]),
            np.array([ranks.ideal_gain((each or {}).values()) for each in gains]),
        )

    def _count_classes(self, measures: Measures, own: _Rows, is_first: np.ndarray) -> None:
        if (own.found + own.lacking > 1).any():
            if self.wants_table:
                raise MepError(
                    "--classes needs one label a row, or a head of tags, and some rows have "
                    "several. Leave it out."
                )
            measures.has_several = True
        if measures.has_several:
            return
        labels, tally = np.zeros(len(is_first), np.int64), measures.tally
        labels[own.owners] = own.classes_at(own.owners, own.places)
        wrong = np.flatnonzero((own.found + own.lacking > 0) & ~is_first & ~own.has_nan)
        rivals = own.rivals(wrong)
        tally.add(labels[own.owners], np.append(labels[is_first], rivals), labels[is_first])
        if self.wants_table:
            is_known = own.found[wrong] > 0
            tally.add_mistakes(labels[wrong[is_known]], rivals[is_known])
            pairs = zip(wrong[~is_known].tolist(), rivals[~is_known].tolist(), strict=True)
            tally.unseen_mistakes.update((own.unseen[row][0], rival) for row, rival in pairs)

    def _count_tags(self, measures: Measures, own: _Rows) -> None:
        """A tag that is missed was taken for its row's highest wrong one."""
        every, tally = np.arange(len(own.found)), measures.tally
        given = (own.scores(every) > 0) & (own.takes_part & ~own.has_nan)[:, None]
        labels, is_hit = own.classes_at(own.owners, own.places), given[own.owners, own.places]
        tally.add(labels, own.classes_at(*np.nonzero(given)), labels[is_hit])
        has_all = np.bincount(own.owners[is_hit], minlength=len(every)) == own.found + own.lacking
        measures.sets += int(own.takes_part.sum())
        measures.sets_right += int(
            (own.takes_part & has_all & (own.seen.highest <= 0) & ~own.has_nan).sum()
        )
        if self.wants_table:
            is_taken = ~is_hit & (own.seen.highest[own.owners] > 0)
            tally.add_mistakes(labels[is_taken], own.rivals(own.owners[is_taken]))


def _rank_by_labels(ranking: Ranking, own: _Rows) -> np.ndarray:
    """Returns which rows have one label, and that as their best class. The first wins a tie."""
    seen, totals = own.seen, own.found + own.lacking
    ranking.rows += int(np.count_nonzero((totals > 0) | seen.invalid))
    is_single = (totals == 1) & (own.found == 1) & ~seen.invalid & ~own.has_nan
    is_first = is_single & (seen.lowest > seen.highest)
    is_behind = is_single & ~is_first
    rows, places = np.flatnonzero(is_behind), own.places[is_behind[own.owners]]
    scores = own.chunk.scores[rows, places].astype(seen.negatives.dtype)
    found = ranks.ranks_of_one(seen.negatives, rows, scores, places)
    counts = np.bincount(np.minimum(found, DEPTH), minlength=DEPTH)
    counts[0] += np.count_nonzero(is_first)
    ranking.add_single(counts)
    is_first[rows[found == 0]] = True
    if (has_more := (totals > 1) & (own.found > 0)).any():
        rows, places, found = own.leading(has_more, lambda rows, places: places)
        is_positive = own.are_positive(rows, places)
        ranking.add(
            Hits(rows, found, is_positive, is_positive), totals, ranks.ideal_of_ones(totals)
        )
    return is_first
