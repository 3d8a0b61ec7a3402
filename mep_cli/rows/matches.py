"""Finds the positives that qrels name among a batch's rows, and counts what is on one side only."""

from dataclasses import replace
from itertools import chain

import numpy as np

from mep_cli.rows.chunk import Chunk
from mep_cli.rows.class_ids import UNKNOWN
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.qrels import words_of
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.spelling import Spelling

# The rows whose query has positives in the qrels; those of them that hold none of those; and those
# positives, and how many of them the rows hold.
COUNTED = ("rows_judged", "rows_without_positive", "positives", "positives_found")


class Matches:
    def __init__(self, qrels: Qrels) -> None:
        self._qrels = qrels
        self.counts = np.zeros(len(COUNTED), np.int64)
        self._own_best = 0  # The rows whose highest entry is a negative with their query's id.
        # Of the queries, and then of the documents: where they are, and an id from each side.
        self._unlike: dict[str, tuple[str, object, object]] = {}

    @property
    def has_any(self) -> bool:
        return bool(self.counts[-1])

    @property
    def counted(self) -> dict[str, int]:
        return dict(zip(COUNTED, self.counts.tolist(), strict=True))

    def mark(self, inputs: Inputs, batch: Aligned, sides: dict[str, Lists]) -> None:
        """Gives `sides` the positions or a mask, in the place of any ids of queries.

        Where a negative has its query's id, `sides` also gets its position, as "itself".
        """
        keys, name = batch.keys, inputs.sides["by" if inputs.is_long else "query_ids"].name
        given = sides.pop("query_ids") if keys is None else Lists(keys, np.ones(len(keys), int))
        queries = words_of(given, name)
        wanted = [self._qrels.positives.get(query, ()) for query in queries]
        counts = np.array(list(map(len, wanted)), np.int64)
        is_rival = [
            bool(own) and query not in own for query, own in zip(queries, wanted, strict=True)
        ]
        if class_ids := inputs.class_ids:
            itself = class_ids.positions(np.array(queries, object))
            positions = class_ids.positions(np.array(list(chain(*wanted)), object))
            is_found = positions != UNKNOWN
            found = np.bincount(Lists(positions, counts).owners()[is_found], minlength=len(counts))
            sides["positions"] = Lists(positions[is_found].astype(np.int32), found)
            documents, examples = class_ids.name, [class_ids.ids[0]] * len(queries)
        else:
            ids, documents = sides["ids"], inputs.sides["ids"].name
            words, ends = words_of(ids, documents), np.cumsum(ids.lengths).tolist()
            rows = [words[end - n : end] for end, n in zip(ends, ids.lengths, strict=True)]
            pairs = zip(queries, rows, strict=True)
            itself = np.array([row.index(query) if query in row else -1 for query, row in pairs])
            hits = [set(own).intersection(row) for own, row in zip(wanted, rows, strict=True)]
            flags = chain(
                *(map(own.__contains__, row) for own, row in zip(hits, rows, strict=True))
            )
            sides["mask"] = replace(ids, values=np.fromiter(flags, bool, len(words)))
            found, examples = np.array(list(map(len, hits))), [next(iter(r), None) for r in rows]
        if (is_rival & (itself >= 0)).any():
            sides["itself"] = Lists(np.where(is_rival, itself, -1), np.ones(len(queries), int))
        is_judged = counts > 0
        lacking = is_judged & (found == 0)
        self.counts += [is_judged.sum(), lacking.sum(), counts.sum(), int(found.sum())]
        for query in queries[:1]:
            self._unlike.setdefault("queries", (name, query, next(iter(self._qrels.positives))))
        for at in np.flatnonzero(is_judged)[:1]:
            self._unlike.setdefault("documents", (documents, examples[at], wanted[at][0]))

    def see_own(self, chunk: Chunk) -> None:
        if chunk.itself is not None:
            ranks = (
                chunk.ranks if chunk.where is None else np.where(chunk.where, chunk.ranks, -np.inf)
            )
            own = np.where(chunk.itself, ranks, -np.inf).max(axis=1)
            self._own_best += int((chunk.itself.any(axis=1) & (own >= ranks.max(axis=1))).sum())

    def check_own(self, spelling: Spelling, least_rows: int = 0) -> None:
        """A query that is in the corpus would be its own hardest negative."""
        judged = int(self.counts[0])
        if judged >= least_rows and 2 * self._own_best > judged:
            ignore, keep = (spelling.option("own_id", how) for how in ("ignore", "keep"))
            raise MepError(
                f"{self._qrels.name}: the best document of most queries has their own id, and is "
                f"no positive. If those are the queries themselves, add {ignore}. If they are "
                f"true negatives, add {keep}."
            )

    def check_end(self) -> None:
        if self._unlike and not self.has_any:
            what, (name, ours, theirs) = list(self._unlike.items())[-1]
            which = "queries" if what == "queries" else "relevant documents"
            raise MepError(
                f"{self._qrels.name}: none of its {which} is in {name}. It has ids such as "
                f"{str(theirs)[:60]!r}, and there they are such as {str(ours)[:60]!r}. Give the "
                f"qrels of these {what}, or write the ids alike."
            )
