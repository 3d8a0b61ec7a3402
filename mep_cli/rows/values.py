"""An input's values for some rows, in NumPy, and what each role makes of them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.rules import marks
from mep_cli.rules.dtypes import FLOAT32, FLOAT64, cast, dtype_named, finfo, is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.hints import Integers
from mep_cli.rules.marks import Terms
from mep_cli.rules.spelling import Spelling

NO_LABELS = (-1, -100)


@frozen
class Lists:
    """A list of values for each row."""

    values: np.ndarray  # All of them, end to end.
    lengths: np.ndarray
    first_row: int = 0
    missing: np.ndarray | None = None  # The values that are null.
    null: np.ndarray | None = None  # The lists that are. Unless all have one size, those are empty.

    @classmethod
    def of(cls, array: pa.Array, dtype: np.dtype, outer: int = 0, first_row: int = 0) -> "Lists":
        """The rows lie inside `outer` levels of lists. A single value is a list of one."""
        lengths = null = None
        hidden: np.ndarray | None = None  # What lies under a null list of a fixed size.
        for depth in range(lists.depth_of(array.type)):
            own, nulls = lists.lengths_of(array), lists.nulls_of(array)
            if depth == outer:
                lengths, null = own, nulls
            elif lengths is not None:  # Deeper lists count as their row's.
                lengths = np.diff(lists.offsets_of(own)[lists.offsets_of(lengths)])
            if nulls is not None:
                hidden = nulls if hidden is None else hidden | nulls
            hidden = None if hidden is None else hidden.repeat(own)
            array = lists.elements_of(array)
        values, missing = lists.to_numpy(array, dtype), lists.nulls_of(array)
        if hidden is not None and hidden.any():
            missing = hidden if missing is None else missing | hidden
        if dtype.kind == "b":
            values = values.view(bool)
        lengths = np.broadcast_to(np.int64(1), len(values)) if lengths is None else lengths
        return cls(values, lengths, first_row, missing, null)

    def __len__(self) -> int:
        return len(self.lengths)

    def __bool__(self) -> bool:
        return True

    @property
    def width(self) -> int | None:
        """The length that all have, if they do."""
        is_even = len(self) and (not self.lengths.strides[0] or not np.ptp(self.lengths))
        return int(self.lengths[0]) if is_even else None

    @property
    def absent(self) -> np.ndarray | None:
        """The lists that are null, and so have no length."""
        absent = None if self.null is None else self.null & (self.lengths == 0)
        return absent if absent is not None and absent.any() else None

    def first_unlike(self, lengths: int | np.ndarray) -> int | None:
        """The first list that has another length. One that is absent has none."""
        if self.width is not None and isinstance(lengths, int) and self.width == lengths:
            return None
        differ = self.lengths != lengths
        differ = differ if self.absent is None else differ & ~self.absent
        return int(differ.argmax()) if differ.any() else None

    def owners(self) -> np.ndarray:
        """For each value, its list."""
        return np.arange(len(self)).repeat(self.lengths)

    def row_of(self, at: int) -> str:
        return f"row {self.first_row + self.owners()[at]}"

    def place_of(self, at: int) -> str:
        return f"{self.row_of(at)}, column {at - self.lengths[: self.owners()[at]].sum()}"

    def are_in(self, rows: np.ndarray) -> np.ndarray:
        """For each value, whether it is in one of those rows."""
        chosen = np.zeros(len(self), bool)
        chosen[rows] = True
        return chosen.repeat(self.lengths)

    def of_rows(self, rows: np.ndarray) -> "Lists":
        """Those rows, which are in rising order."""
        kept = self.are_in(rows)
        missing = None if self.missing is None else self.missing[kept]
        return Lists(self.values[kept], self.lengths[rows], self.first_row, missing)

    def padded(self, width: int | None = None, filler: object = 0) -> np.ndarray:
        """A matrix with a row for each list. By default it is as wide as the longest."""
        width = width or self.width or int(self.lengths.max(initial=1))
        if self.width == width:
            return self.values.reshape(-1, width)
        matrix = np.full((len(self), width), filler, self.values.dtype)
        matrix[np.arange(width) < self.lengths[:, None]] = self.values
        return matrix

    def filled(self, lengths: int | np.ndarray) -> "Lists":
        """Of floats. An absent list becomes NaN of that length, as an array would store it."""
        if (absent := self.absent) is None:
            return self
        lengths = np.where(absent, lengths, self.lengths)
        values = np.full(lengths.sum(), np.nan, self.values.dtype)
        values[~absent.repeat(lengths)] = self.values
        return Lists(values, lengths, self.first_row)


def is_small_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 2


def decoded_dtype(
    dtype: np.dtype, name: str, how: Integers | None, spelling: Spelling, are_vectors: bool
) -> np.dtype:
    """Scores and vectors of 8 or 16 bits are usually codes, so the user says what they mean."""
    if not is_small_integer(dtype):
        return dtype
    readings = {"bits": "eight signs a byte"} if are_vectors else {}
    if dtype.itemsize == 2:
        readings = {"bfloat16": "the bits of bfloat16", "float16": "the bits of float16"}
    readings["values"] = "the numbers themselves"
    if how not in readings:
        ways = (f"{spelling.option('integers', way)} for {what}" for way, what in readings.items())
        raise MepError(
            f"{name}: holds {dtype}, which is often a code for other numbers. Say what it stands "
            f"for, with {', or '.join(ways)}. Other codes have to be saved as floats."
        )
    return FLOAT32 if how in ("values", "bits") else dtype_named(str(how))


def decode(values: np.ndarray, how: Integers | None) -> np.ndarray:
    if how in (None, "values") or not is_small_integer(values.dtype):
        return values
    if how != "bits":
        return values.view(dtype_named(str(how)))
    # sentence-transformers takes 128 from each byte to store it as int8.
    packed = np.asarray(values.view(np.uint8) ^ (128 if values.dtype.kind == "i" else 0), np.uint8)
    return np.unpackbits(packed, axis=-1).astype(FLOAT32) * 2 - 1


def as_floats(given: Lists, dtype: np.dtype, how: Integers | None = None) -> Lists:
    """With NaN for a null."""
    values, missing = cast(decode(given.values, how), dtype), given.missing
    if len(values) > len(given.values):  # Each byte was eight signs.
        missing = None if missing is None else missing.repeat(8)
        given = replace(given, lengths=8 * given.lengths, missing=missing)
    if missing is not None:
        values = np.where(missing, dtype.type(np.nan), values)
    return replace(given, values=values)


def as_mask(given: Lists, terms: Terms) -> Lists:
    if given.missing is not None and given.missing.any():
        place = given.place_of(int(given.missing.argmax()))
        raise MepError(f"{terms.name}: {place} is null. Make it 0 or 1.")
    return replace(given, values=marks.as_mask(given.values, terms, given.place_of))


def _word(value: object) -> str | None:
    word = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    return None if word is None else str(word)


def as_words(ids: np.ndarray) -> np.ndarray:
    """Strings, which are equal however they were stored. None is a null."""
    return np.asarray(np.frompyfunc(_word, 1, 1)(ids.astype(object)), object)


def has_id(ids: np.ndarray) -> np.ndarray:
    """Of what `as_ids` gives."""
    return np.not_equal(ids, np.array(None)) if ids.dtype.hasobject else ids >= 0


def as_integers(given: Lists, terms: Terms) -> Lists:
    """Floats must be whole, and NaN is null. Integers and strings stay as they are."""
    values = given.values
    if values.dtype == bool:
        raise MepError(f"{terms.name}: booleans are not ids. Give a mask to {terms.mask}.")
    if not is_float(values.dtype):
        return given
    exact_below, values = 2.0 ** (finfo(values.dtype).nmant + 1), values.astype(FLOAT64)
    missing = np.isnan(values) | (False if given.missing is None else given.missing)
    if (wrong := ~missing & ((values != np.floor(values)) | (np.abs(values) > exact_below))).any():
        at = int(wrong.argmax())
        raise MepError(
            f"{terms.name}: {values[at]} in {given.row_of(at)} is not a whole number that "
            f"{given.values.dtype} holds exactly. Store ids as integers."
        )
    ids = np.where(missing, 0, values).astype(np.int64)
    return replace(given, values=ids, missing=missing if missing.any() else None)


def as_ids(
    given: Lists, ignored: Collection[int | str], terms: Terms, are_judged: bool = False
) -> Lists:
    """Signed integers with -1 for none, or strings with None.

    Other numbers below 0 may be ids that overflowed. They are refused, unless they `are_judged`.
    """
    given = as_integers(given, terms)
    values = given.values
    none = np.zeros(len(values), bool) if given.missing is None else given.missing.copy()
    if values.dtype.kind == "u" and values.max(initial=0) < 2**63:
        values = values.astype(np.int64)
    if values.dtype.kind != "i":
        words, said = as_words(values), {str(number) for number in (*NO_LABELS, *ignored)}
        words[none | np.frompyfunc(said.__contains__, 1, 1)(words).astype(bool)] = None
        return replace(given, values=words, missing=None)
    if ignored or values.min(initial=0) < 0:
        for number in (each for each in (*NO_LABELS, *ignored) if isinstance(each, int)):
            none |= values == number
        if not are_judged and (wrong := (values < 0) & ~none).any():
            at = int(wrong.argmax())
            raise below_zero(int(values[at]), given.row_of(at), terms)
    return replace(given, values=np.where(none, -1, values) if none.any() else values, missing=None)


def below_zero(number: int, place: str, terms: Terms) -> MepError:
    return MepError(
        f"{terms.name}: has {number} in {place}, and only -1 and -100 mean none. If it does too, "
        f"add {terms.spelling.option('ignore_label', number)}. If it is a hash, or an id that "
        "overflowed, store the ids in an unsigned or a wider type."
    )
