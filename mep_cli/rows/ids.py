"""`ids`: finds a row's labels and its repeated classes, and makes room for absent labels."""

import numpy as np

from mep_cli.rows.values import as_words, has_id
from mep_cli.rules.dtypes import cast, finfo
from mep_cli.rules.frozen import frozen
from mep_cli.rules.words import is_blurred


@frozen
class Placed:
    """Rows whose labels have been looked for among their ids.

    Once a label is placed, the rows have a spare column for each label. It holds the entry that
    gave up its place, which is solved with the others and is not written.
    """

    scores: np.ndarray
    ids: np.ndarray
    mask: np.ndarray
    live: np.ndarray | None  # The entries that take part.
    absent: np.ndarray  # For each label: whether it is still not among the ids.


def any_in_rows(flags: np.ndarray) -> np.ndarray:
    """As `flags.any(axis=1)`, which is slow on short rows."""
    found = np.zeros(len(flags), bool)
    found[np.flatnonzero(flags) // flags.shape[1]] = True
    return found


def comparable(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two arrays of ids, as strings unless both are integers."""
    if a.dtype.hasobject == b.dtype.hasobject:
        return a, b
    a, b = (np.where(has_id(each), as_words(each), np.array(None)) for each in (a, b))
    return a, b


def with_spare_columns(array: np.ndarray, count: int) -> np.ndarray:
    return np.hstack([array, np.zeros((len(array), count), array.dtype)])


def are_blurred(ids: np.ndarray) -> np.ndarray | None:
    """Which may stand for several tokens, if any does."""
    blurred = set(filter(is_blurred, set(ids.ravel().tolist()))) if ids.dtype.hasobject else ()
    return np.frompyfunc(blurred.__contains__, 1, 1)(ids).astype(bool) if blurred else None


def find_labels(
    scores: np.ndarray,
    ids: np.ndarray,
    live: np.ndarray | None,
    labels: np.ndarray,
    ranks: np.ndarray,
    own: np.ndarray | None,
) -> Placed:
    """Among tokens that print alike, a label's `own` score tells which of the `ranks` is its."""
    ours, theirs = comparable(ids, labels)
    mask, absent = np.zeros(ids.shape, bool), has_id(labels)
    is_told = None if own is None else are_blurred(labels)
    for column in range(labels.shape[1]):
        hits = ours == theirs[:, column, None]
        hits[~absent[:, column]] = False
        if own is not None and is_told is not None:
            rows = is_told[:, column] & ~np.isnan(own[:, column])
            hits[rows] &= ranks[rows] == cast(own[rows, column, None], ranks.dtype)
        mask |= hits
        absent[:, column] &= ~any_in_rows(hits)
    return Placed(scores, ids, mask, live, absent)


def place_labels(
    found: Placed, ranks: np.ndarray, labels: np.ndarray, own: np.ndarray, score_matters: bool
) -> Placed:
    """Each absent label takes the place of its row's lowest negative; of equals, the last.

    A row needs two negatives for that, since one has to stay. `own` has the labels' scores, or NaN.
    Unless the `score_matters`, a label then keeps the score of the entry that it displaces.
    """
    if not found.absent.any():
        return found
    n, spare, absent = found.scores.shape[1], labels.shape[1], found.absent.copy()
    ids, labels = comparable(found.ids, labels)
    ids = ids.astype(np.promote_types(ids.dtype, labels.dtype), copy=False)
    live = np.broadcast_to(True if found.live is None else found.live, ids.shape)
    scores, ids, mask, live = (
        with_spare_columns(array, spare) for array in (found.scores, ids, found.mask, live)
    )
    for column in range(spare):
        rows = np.flatnonzero(absent[:, column])
        negative = ~mask[rows, :n] & live[rows, :n]
        has_room = np.count_nonzero(negative, axis=1) > 1
        rows, negative = rows[has_room], negative[has_room]
        # NaN and +inf must stay, so that their rows are invalid.
        order = np.where(negative, ranks[rows], np.inf).astype(np.promote_types(ranks.dtype, "f4"))
        places = n - 1 - np.fmin(order, np.inf)[:, ::-1].argmin(axis=1)
        is_ordinary = order[np.arange(len(rows)), places] < np.inf
        rows, places = rows[is_ordinary], places[is_ordinary]
        for array in (scores, ids, live):
            array[rows, n + column] = array[rows, places]
        given = cast(own[rows, column], scores.dtype)
        if not score_matters:
            lowest = np.maximum(scores[rows, places], finfo(scores.dtype).min)
            given = np.where(np.isnan(given), lowest, given)
        scores[rows, places], ids[rows, places], mask[rows, places] = (
            given,
            labels[rows, column],
            True,
        )
        absent[rows] &= labels[rows] != labels[rows, column, None]  # It may be repeated.
    return Placed(scores, ids, mask, live, absent)


@frozen
class Repeats:
    """The entries whose id an earlier entry of their row has. They stand for the same class."""

    later: tuple[np.ndarray, np.ndarray]  # Their rows and columns.
    first: tuple[np.ndarray, np.ndarray]  # Those of each one's earliest like.
    clashing: np.ndarray  # For each row: whether one of its ids has two scores. None is listed.


def _as_numbers(ids: np.ndarray) -> np.ndarray:
    if ids.dtype.kind in "iu":
        return ids
    codes: dict[object, int] = {}
    numbers = [codes.setdefault(id_, len(codes)) for id_ in ids.reshape(-1).tolist()]
    return np.reshape(numbers, ids.shape)


def find_repeats(ids: np.ndarray, scores: np.ndarray, live: np.ndarray | None) -> Repeats | None:
    """A score of -inf is left out, since padding often has that and the id 0."""
    ids, n = _as_numbers(ids), ids.shape[1]
    counted = scores != -np.inf if live is None else (scores != -np.inf) & live
    # A false alarm, from a narrowed id or from the start of the next row, only costs a closer look.
    quick = ids.astype(np.int32)
    if not counted.all():  # The other entries get numbers of their own.
        np.copyto(quick, ~np.arange(n, dtype=np.int32), where=~counted)
    quick.sort()
    flat = quick.reshape(-1)
    suspects = np.unique(np.flatnonzero(flat[1:] == flat[:-1]) // n)
    if not len(suspects):
        return None
    rows, columns = counted[suspects].nonzero()
    rows = suspects[rows]
    order = np.lexsort((ids[rows, columns], rows))
    rows, columns = rows[order], columns[order]
    own = ids[rows, columns]
    is_new = np.concatenate([[True], (rows[1:] != rows[:-1]) | (own[1:] != own[:-1])])
    firsts = columns[is_new][np.cumsum(is_new) - 1]
    clashing = np.zeros(len(ids), bool)
    clashing[rows[~is_new & (scores[rows, columns] != scores[rows, firsts])]] = True
    listed = ~is_new & ~clashing[rows]
    return Repeats((rows[listed], columns[listed]), (rows[listed], firsts[listed]), clashing)


def _with_turns(ids: np.ndarray, live: np.ndarray) -> np.ndarray:
    """For each live entry, one number for its row, its id, and how often the row has had that."""
    keys = live.nonzero()[0] * (ids.max() + 1) + ids[live]
    order = np.argsort(keys, kind="stable")
    turns = np.empty(len(keys), np.int64)
    turns[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + 1j * turns


def by_our_ids(
    ids: np.ndarray, live: np.ndarray, theirs: np.ndarray, their_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Another run's scores for our entries, which are -inf where it lacks them; and for each row,
    the highest score of the entries that only it has."""
    ids, their_ids = comparable(ids, their_ids)
    is_there, blurred = has_id(their_ids), are_blurred(their_ids)
    counted = is_there if blurred is None else is_there & ~blurred
    if repeats := find_repeats(their_ids, theirs, counted):
        is_there[repeats.later] = False
    both = _as_numbers(np.hstack([ids, their_ids]))
    both, n = np.unique(both, return_inverse=True)[1].reshape(both.shape), ids.shape[1]
    is_ours = np.arange(n + their_ids.shape[1]) < n
    is_live = np.hstack([live, is_there])
    our_keys, their_keys = (_with_turns(both, is_live & side) for side in (is_ours, ~is_ours))
    _, here, there = np.intersect1d(our_keys, their_keys, True, return_indices=True)
    matched, rest = np.full(ids.shape, -np.inf, theirs.dtype), np.where(is_there, theirs, -np.inf)
    places = np.flatnonzero(is_there)[there]
    matched.flat[np.flatnonzero(live)[here]], rest.flat[places] = theirs.flat[places], -np.inf
    return matched, rest.max(axis=1).astype(theirs.dtype)
