"""Which masks and labels are valid, and how their shapes must fit the scores'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mep_cli.rules.dtypes import FLOAT64, is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.spelling import KEYWORDS, Spelling

# None is an axis whose length is not known in advance, or varies.
Shape = tuple[int | None, ...]
# Words for the place of an entry, from its index in the flattened array.
Place = Callable[[int], str]


@dataclass(frozen=True)
class Terms:
    """What the user calls an array, and the options that a message may point to."""

    name: str
    spelling: Spelling = KEYWORDS

    @property
    def mask(self) -> str:
        return self.spelling.option("mask")

    @property
    def labels(self) -> str:
        return self.spelling.option("labels")


class LabelOutOfRange(MepError):
    """A label is past the end of its row. It may be the id of a class, and not a position."""


def check_one_of(**ways: object) -> None:
    """Of the keywords that name the positives, exactly one must not be None."""
    if sum(value is not None for value in ways.values()) != 1:
        mask, labels, *others = (f"{name}=" for name in ways)
        raise MepError(
            f"name the positives with either {mask} or {labels}, and not both; "
            f"or else with {' or '.join(others)} alone"
        )


def show_shape(shape: Sequence[int | None]) -> str:
    sizes = ["?" if size is None else str(size) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"


def shapes_agree(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(None in (i, j) or i == j for i, j in zip(a, b, strict=True))


def place_in(shape: tuple[int, ...]) -> Place:
    return lambda flat: f"index {list(map(int, np.unravel_index(flat, shape)))}"


def _with_classes(leading: Shape, n: int | None, axis: int) -> str:
    """The shape to type, for scores that have their classes on `axis`."""
    axis %= len(leading) + 1
    return show_shape((*leading[:axis], n, *leading[axis:]))


def row_or_column(n: int | None, terms: Terms, rank: int = 2, axis: int = -1) -> MepError:
    """`rank` is that of the scores."""
    shape = (*[1] * (rank - 2), n)
    return MepError(
        f"{terms.name}: shape {show_shape(shape)} could be one row for all or one value a row. "
        f"Reshape it to {_with_classes((1,) * (rank - 1), n, axis)} for one row, or to "
        f"{_with_classes(shape, 1, axis)} for {terms.spelling.option('where')} to skip rows. "
        f"Class ids go to {terms.labels}."
    )


def _is_one_row(shape: Shape) -> bool:
    """With no set, since hashing a size would make torch.compile fix it."""
    return all(size == 1 for size in shape[:-1])


def fits_rows_and_classes(shape: Shape, scores: Shape) -> bool:
    """Whether `shape` has one value for each row, and just as well one for each class."""
    is_like_a_row = bool(shape) and _is_one_row(shape) and shape[-1] == scores[-1]
    return is_like_a_row and shape == scores[:-1] and scores[-1] not in (0, 1)


def is_one_row_for_all(
    shape: Shape, scores: Shape, terms: Terms, may_be_common: bool = True, axis: int = -1
) -> bool:
    """Whether a mask of `shape` is one row for all. Refuses one that does not fit.

    Both shapes have the classes last. `axis` is where the caller's own scores have them.
    """
    n = scores[-1]
    if may_be_common and len(scores) > 1 and shape:
        if fits_rows_and_classes(shape, scores):
            raise row_or_column(n, terms, len(scores), axis)
        one_row = len(shape) in (1, 2, len(scores)) and _is_one_row(shape)
        if one_row and shape != scores and n in (None, shape[-1]):
            return True
    if shapes_agree(shape, scores):
        return False
    hint = "Give it the scores' shape."
    if shapes_agree(shape, scores[:-1]) or shapes_agree(shape, (*scores[:-1], 1)):
        hint = f"If it holds class ids, give it to {terms.labels}."
    elif shape == scores[::-1]:
        hint = "It looks transposed: rows run along the last axis."
    raise MepError(
        f"{terms.name}: shape {show_shape(shape)} does not fit scores of shape "
        f"{show_shape(scores)}. {hint}"
    )


def is_one_value_a_row(shape: Shape, scores: Shape, may_be_common: bool = True) -> bool:
    """Whether a `where` of `shape` takes or skips whole rows.

    It has the leading shape, perhaps with a last axis of 1. One that could as well be one row for
    all is left for `is_one_row_for_all` to refuse.
    """
    leading, n = scores[:-1], scores[-1]
    if len(shape) == len(scores):
        return shape[-1] == 1 and n != 1 and shapes_agree(shape[:-1], leading)
    could_be_common = may_be_common and bool(shape) and _is_one_row(shape) and shape[-1] == n
    return shapes_agree(shape, leading) and not could_be_common


def likely_mask(terms: Terms) -> MepError:
    return MepError(
        f"{terms.name}: labels of the scores' own shape are probably a mask. Give it to "
        f"{terms.mask}; if they are class ids, pad each row with one more -1."
    )


def has_label_axis(shape: Shape, scores: Shape, terms: Terms) -> bool:
    """Whether labels of `shape` give several ids a row. Refuses those that do not fit."""
    if shapes_agree(shape, scores[:-1]):
        return False
    if not shapes_agree(shape[:-1], scores[:-1]):
        as_images = len(scores) > 2 and shapes_agree(shape, (scores[0], *scores[2:]))
        other_way = f" If the classes are on axis 1, add {terms.spelling.option('axis', 1)}."
        raise MepError(
            f"{terms.name}: shape {show_shape(shape)} does not fit scores of shape "
            f"{show_shape(scores)}. Labels need shape {show_shape(scores[:-1])}, or one more "
            f"axis for several a row; they are never shifted.{other_way * as_images}"
        )
    if shape[-1] == scores[-1] and shape[-1] not in (None, 0, 1):
        raise likely_mask(terms)
    return True


def _check_numeric(values: np.ndarray, terms: Terms) -> None:
    if values.dtype.kind not in "biu" and not is_float(values.dtype):
        raise MepError(f"{terms.name}: it holds {values.dtype}, not numbers. Convert it first.")


def as_mask(values: np.ndarray, terms: Terms, place: Place) -> np.ndarray:
    """Booleans from numbers that are all exactly 0 or 1."""
    _check_numeric(values, terms)
    if values.dtype.itemsize == 1 and values.view(np.uint8).max(initial=0) <= 1:
        return values.view(np.bool_)
    if values.dtype == np.bool_:
        values = values.view(np.uint8)
    mask = values == 1
    wrong = ~mask & (values != 0)
    if not wrong.any():
        return mask
    at = int(wrong.argmax())
    value = values.flat[at].item()
    ids = f"; class ids go to {terms.labels}" if value > 1 and value % 1 == 0 else ""
    raise MepError(
        f"{terms.name}: {value} at {place(at)} is not 0 or 1. Compare first (as in `mask > 0`) "
        f"to make a mask{ids}."
    )


def as_labels(
    values: np.ndarray, classes: int | np.ndarray, terms: Terms, place: Place
) -> np.ndarray:
    """int32 ids below `classes` (one count, or one for each id), with -1 for no label."""
    _check_numeric(values, terms)
    if values.dtype == np.bool_:
        raise MepError(f"{terms.name}: booleans are not class ids. Give a mask to {terms.mask}.")
    if is_float(values.dtype):
        values = values.astype(FLOAT64)
        broken = ~np.isfinite(values) | (values != np.floor(values))
        if broken.any():
            at = int(broken.argmax())
            raise MepError(
                f"{terms.name}: {values.flat[at]} at {place(at)} is not a class id. "
                "Use whole numbers, and -1 for no label."
            )
    over = values >= classes
    if np.count_nonzero(over):
        at = int(over.argmax())
        n = np.broadcast_to(classes, values.shape).flat[at]
        raise LabelOutOfRange(
            f"{terms.name}: label {int(values.flat[at])} at {place(at)} is out of range for {n} "
            "classes. Ids count from 0; use -1 for no label."
        )
    return (values if values.dtype.kind == "u" else np.maximum(values, -1)).astype(np.int32)


TWO_CLASSES = (
    "A row needs two classes. For the probability p of class 1, save the two columns 1 - p and p; "
    "for a logit x, the columns 0 and x. Then name each row's class as its label."
)
