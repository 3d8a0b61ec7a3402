"""Finds the positives that qrels name among a batch's rows, and counts what is on one side only."""

from dataclasses import replace
from itertools import chain
from typing import Any, get_args

import numpy as np

from mep_cli.rows import values
from mep_cli.rows.chunk import Chunk, both
from mep_cli.rows.class_ids import UNKNOWN, ClassIds
from mep_cli.rows.labels import TELLING_ROWS
from mep_cli.rows.marks import Marker
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.hints import OwnId
from mep_cli.rules.marks import Terms
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.spelling import Spelling

# The rows whose query has positives in the qrels; those of them that hold none of those; and those
# positives, and how many of them the rows hold.
COUNTED = ("rows_judged", "rows_without_positive", "positives", "positives_found")


def words_of(given: Lists, name: str) -> list[Any]:
    """Ids as strings, however they were stored. None is a null."""
    given = values.as_integers(given, Terms(name))
    words = values.as_words(given.values)
    is_null = (words == "") | (False if given.missing is None else given.missing)
    return list(np.where(is_null, np.array(None), words))


# Of the queries, and then of the documents: where they are, and an id from each side.
Unlike = dict[str, tuple[str, object, object]]


def no_match(qrels: Qrels, examples: Unlike) -> MepError:
    what, (name, ours, theirs) = list(examples.items())[-1]
    which = "queries" if what == "queries" else "relevant documents"
    return MepError(
        f"{qrels.name}: none of its {which} is in {name}. It has ids such as "
        f"{str(theirs)[:60]!r}, and there they are such as {str(ours)[:60]!r}. Give the "
        f"qrels of these {what}, or write the ids alike."
    )


def check_own_best(own_best: int, judged: int, qrels: Qrels, spelling: Spelling) -> None:
    """A query that is in the corpus would be its own hardest negative."""
    if 2 * own_best > judged:
        ignore, keep = (spelling.option("own_id", how) for how in get_args(OwnId))
        raise MepError(
            f"{qrels.name}: the best document of most queries has their own id, and is no "
            f"positive. If those are the queries themselves, add {ignore}. If they are true "
            f"negatives, add {keep}."
        )


@frozen
class Judging:
    qrels: Qrels
    queries: str  # The names of the two inputs that have the ids.
    documents: str
    class_ids: ClassIds | None  # Those of the documents, unless each row has its own.
    own_id: OwnId | None  # None refuses the rows if most are their own best document.
    is_whole: bool  # Whether these are all the rows, so that some have to match.
    spelling: Spelling


class QrelsMarker(Marker):
    def __init__(self, judging: Judging) -> None:
        self._judging, self._qrels = judging, judging.qrels
        self.counted = dict.fromkeys(COUNTED, 0)
        self.examples: Unlike = {}
        self._own_best = 0  # The rows whose highest entry is a negative with their query's id.

    @property
    def has_any(self) -> bool:
        return bool(self.counted["positives_found"])

    def mark(self, batch: Aligned, rows: Lists, sides: dict[str, Lists]) -> None:
        """Gives `sides` the positions or a mask, in the place of any ids of queries.

        Where a negative has its query's id, `sides` also gets its position, as "itself".
        """
        keys = batch.keys
        given = sides.pop("query_ids") if keys is None else Lists(keys, np.ones(len(keys), int))
        self.mark_queries(given, sides)

    def mark_queries(self, given: Lists, sides: dict[str, Lists]) -> None:
        """The same, for the rows that have those ids."""
        name, documents = self._judging.queries, self._judging.documents
        queries = words_of(given, name)
        sides["queries"] = Lists(np.array(queries, object), np.ones(len(queries), int))
        wanted = [self._qrels.positives.get(query, ()) for query in queries]
        counts = np.array(list(map(len, wanted)), np.int64)
        is_rival = [
            bool(own) and query not in own for query, own in zip(queries, wanted, strict=True)
        ]
        if class_ids := self._judging.class_ids:
            itself = class_ids.positions(np.array(queries, object))
            positions = class_ids.positions(np.array(list(chain(*wanted)), object))
            is_found = positions != UNKNOWN
            found = np.bincount(Lists(positions, counts).owners()[is_found], minlength=len(counts))
            sides["positions"] = Lists(positions[is_found].astype(np.int32), found)
            examples = [class_ids.ids[0]] * len(queries)
        else:
            ids = sides["ids"]
            words, ends = words_of(ids, documents), np.cumsum(ids.lengths).tolist()
            listed = [words[end - n : end] for end, n in zip(ends, ids.lengths, strict=True)]
            pairs = zip(queries, listed, strict=True)
            itself = np.array([row.index(query) if query in row else -1 for query, row in pairs])
            hits = [set(own).intersection(row) for own, row in zip(wanted, listed, strict=True)]
            flags = chain(
                *(map(own.__contains__, row) for own, row in zip(hits, listed, strict=True))
            )
            sides["mask"] = replace(ids, values=np.fromiter(flags, bool, len(words)))
            found, examples = np.array(list(map(len, hits))), [next(iter(r), None) for r in listed]
        if (is_rival & (itself >= 0)).any():
            sides["itself"] = Lists(np.where(is_rival, itself, -1), np.ones(len(queries), int))
        is_judged = counts > 0
        lacking = is_judged & (found == 0)
        new = zip(COUNTED, (is_judged, lacking, counts, found), strict=True)
        self.counted = {key: self.counted[key] + int(each.sum()) for key, each in new}
        for query in queries[:1]:
            self.examples.setdefault("queries", (name, query, next(iter(self._qrels.positives))))
        for at in np.flatnonzero(is_judged)[:1]:
            self.examples.setdefault("documents", (documents, examples[at], wanted[at][0]))

    def in_chunk(self, chunk: Chunk, classes: np.ndarray) -> Chunk:
        if chunk.itself is None:
            return chunk
        itself, is_ignored = classes == chunk.itself, self._judging.own_id == "ignore"
        return replace(
            chunk, itself=itself, where=both(chunk.where, ~itself if is_ignored else None)
        )

    def see(self, chunk: Chunk) -> None:
        if chunk.itself is None or self._judging.own_id:
            return
        ranks = chunk.ranks if chunk.where is None else np.where(chunk.where, chunk.ranks, -np.inf)
        own = np.where(chunk.itself, ranks, -np.inf).max(axis=1)
        self._own_best += int((chunk.itself.any(axis=1) & (own >= ranks.max(axis=1))).sum())
        if self.counted["rows_judged"] >= TELLING_ROWS:
            self.check_chunks()

    def check_chunks(self) -> None:
        check_own_best(
            self._own_best, self.counted["rows_judged"], self._qrels, self._judging.spelling
        )

    def check_end(self) -> None:
        if self._judging.is_whole and self.examples and not self.has_any:
            raise no_match(self._qrels, self.examples)
