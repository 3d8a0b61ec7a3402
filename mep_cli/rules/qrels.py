"""Which documents are the positives of each query."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note

# As BEIR, ir_datasets, PyTerrier and ranx name the query, the document and the grade.
_NAMES = (
    r"(query|q|topic)[-_ ]?(id)?",
    r"(corpus|doc|document|passage|p)[-_ ]?(id|no)?",
    r"score|rel|relevance|grade|label",
)


def qrels_columns(names: Sequence[str]) -> list[str]:
    """Those of the names that are a query's, a document's and a grade's, in that order."""
    return [name for usual in _NAMES for name in names if re.fullmatch(usual, name, re.IGNORECASE)]


@dataclass(frozen=True, eq=False)
class Qrels:
    name: str
    positives: Mapping[str, tuple[str, ...]]  # Of each query that has any.
    # The grades above 0, of each query for which they are not just 1 for each positive.
    graded: Mapping[str, Mapping[str, float]]
    notes: tuple[Note, ...] = ()

    def gains(self, query: str) -> Mapping[str, float] | None:
        """Of its documents, for nDCG. None if the query was not judged."""
        if query in self.graded:
            return self.graded[query]
        return dict.fromkeys(self.positives[query], 1) if query in self.positives else None

    @classmethod
    def of(
        cls, name: str, lines: Iterable[tuple[str, str, float]], least: float, option: str
    ) -> "Qrels":
        """From queries, documents and grades. `option` is what gives the `least` of a positive."""
        judged: dict[str, dict[str, float]] = {}
        for query, document, grade in lines:
            own = judged.setdefault(query, {})
            own[document] = max(older := own.get(document, grade), grade)
            if (older >= least) != (grade >= least):
                raise MepError(
                    f"{name}: grades {document[:60]!r} twice for the query {query[:60]!r}, as a "
                    "positive and as a negative. Keep one of those lines."
                )
        found = {query: tuple(d for d in own if own[d] >= least) for query, own in judged.items()}
        if not any(found.values()):
            raise MepError(
                f"{name}: has no grade of {least:g} or more. Check it, or lower {option}."
            )
        graded = {
            query: gains
            for query, own in judged.items()
            if not (gains := {d: grade for d, grade in own.items() if grade > 0})
            or gains != dict.fromkeys(found[query], 1)
        }
        return cls(name, {query: own for query, own in found.items() if own}, graded)
