"""Scores that are probably meant in another way, and the options that read them so."""

import numpy as np

from mep_cli.files.columns import Columns
from mep_cli.rows.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.spelling import Spelling, listed

TWO_CLASSES = (
    "A row needs two classes. For the probability p of class 1, save the two columns 1 - p and p; "
    "for a logit x, the columns 0 and x. Then name each row's class as its label."
)


def are_probabilities(values: np.ndarray) -> bool:
    """Each of its own example: those of one example's classes would add up to 1."""
    values = values.astype(np.float64)
    is_within = len(values) > 1 and values.min() >= 0 and values.max() <= 1
    return bool(is_within and abs(values.sum() - 1) > 0.01)


def on_count_of_groups(name: str, count: int, found: str, sources: Sources) -> MepError:
    problem = f"{name} has {count:,} ids, but the scores have {found}. Give one id for each."
    if sources.column_groups:
        return MepError(problem)
    return MepError(
        f"{problem} If they are queries by gallery, add --column-groups; no diagonal is then "
        "ignored. If they are embeddings, add --cosine or --dot."
    )


def on_single_numbers(first: Columns, spelling: Spelling, are_vectors: bool) -> MepError:
    """They may be one class of two, or one candidate a line with a key beside them."""
    if are_vectors:
        return MepError(
            f"{first.name}: has no lists of numbers, and so no embeddings. Give a column of "
            "lists, or a column for each dimension."
        )
    return MepError(
        f"{first.name}: one column of single numbers is not a score matrix. {TWO_CLASSES} If each "
        f"line is one candidate for a query, give the query's column to {spelling.option('by')}, "
        f"and a column of 0 and 1 to {spelling.option('mask')}. The file has "
        f"{listed(first.file.names)}."
    )


def on_label_out_of_range(error: MepError, first: Columns, spelling: Spelling) -> MepError:
    """The rows may hold only some classes, whose ids lie beside them."""
    holds = f" The file has {listed(first.file.names)}." * first.file.has_header
    return MepError(
        f"{error} If that label means none, give it to {spelling.option('ignore_label')}. If a row "
        f"holds only some classes, as top-k logits do, give their ids to {spelling.option('ids')}."
        f"{holds}"
    )
