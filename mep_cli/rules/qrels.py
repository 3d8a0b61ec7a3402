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
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(
        cls, name: str, lines: Iterable[tuple[str, str, float]], least: float, option: str
    ) -> "Qrels":
        """From queries, documents and grades. `option` is what gives the `least` of a positive."""
        judged: dict[str, dict[str, bool]] = {}
        for query, document, grade in lines:
            is_positive = grade >= least
            if judged.setdefault(query, {}).setdefault(document, is_positive) != is_positive:
                raise MepError(
                    f"{name}: grades {document[:60]!r} twice for the query {query[:60]!r}, as a "
                    "positive and as a negative. Keep one of those lines."
                )
        found = {query: tuple(filter(own.get, own)) for query, own in judged.items()}
        if not any(found.values()):
            raise MepError(
                f"{name}: has no grade of {least:g} or more. Check it, or lower {option}."
            )
        return cls(name, {query: own for query, own in found.items() if own})
