"""The lines of two files are paired by position only while the columns that they share agree."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import combinations, compress

import numpy as np

from mep_cli.files.columns import Columns, spare_axes
from mep_cli.files.file import File
from mep_cli.job.job import Job
from mep_cli.plan.feeds import feeds_of
from mep_cli.plan.implied import find, ranges_of
from mep_cli.plan.sources import Location
from mep_cli.rows.read import Aligned, read
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.spelling import Spelling
from mep_cli.rules.words import is_null

# The column of a pandas index that has no name: in CSV, in CSV that was saved twice, and in Arrow.
_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__")


def _plain(value: object) -> object:
    """What is left of a value in any format: 7 for "007" and 7.0, and None for an empty cell."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = " ".join(text.split())
    if is_null(text):
        return None
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    return text


def _is_whole(plain: object) -> bool:
    """Whether it is a null, or an integer that a float holds exactly."""
    return plain is None or (isinstance(plain, Decimal) and abs(plain) < 2**53 and plain % 1 == 0)


def _with_nulls(given: Lists) -> np.ndarray:
    values = given.values if given.values.dtype.kind in "iuO" else given.values.astype(object)
    return values if given.missing is None else np.where(given.missing, np.array(None), values)


@frozen
class Shared:
    """A column or an array of integers or strings, and its like in another file."""

    ours: Columns
    theirs: Columns
    are_floats: Sequence[object]
    is_index: bool
    spelling: Spelling

    @property
    def inputs(self) -> dict[str, Columns]:
        return {
            f"{self.theirs.name} in {each.file.name}": each for each in (self.ours, self.theirs)
        }


class _Comparison:
    def __init__(self, shared: Shared) -> None:
        self.inputs, self._are_floats = shared.inputs, shared.are_floats
        self._is_index, self._spelling = shared.is_index, shared.spelling
        self._is_measure = False
        self._seen = 0
        self._postponed: MepError | None = None
        self._balance = 0  # It is 0 if both have had the same values, in any order.

    def _refusal(self, row: int, ours: object, theirs: object) -> MepError:
        here, there = (
            f"the index of {each.file.name}" if self._is_index else each.name
            for each in self.inputs.values()
        )
        return MepError(
            f"row {row} has {str(ours)[:60]!r} in {here}, but {str(theirs)[:60]!r} in {there}. Put "
            "both files in the same order or, if their rows do belong together as they stand, add "
            f"{self._spelling.option('pair_by_position', True)}."
        )

    def compare(self, batch: Aligned) -> None:
        """An index that only counts its rows is often beside one that kept the ids of a larger
        table. So it is only held against an index that has the same numbers in another order."""
        a, b = (Lists.of(batch.values.column(k), each.dtype) for k, each in self.inputs.items())
        first, self._seen = self._seen, self._seen + len(a)
        if self._is_measure or not np.array_equal(a.lengths, b.lengths):
            return  # Lists that are padded or cut in other ways say nothing of the order.
        ours, theirs = _with_nulls(a), _with_nulls(b)
        places = np.flatnonzero(False if self._postponed else ours != theirs)
        for at, x, y in zip(places, ours[places].tolist(), theirs[places].tolist(), strict=True):
            if str(x) != str(y) and _plain(x) != _plain(y):
                floats = compress((ours, theirs), self._are_floats)
                if not all(_is_whole(_plain(value)) for each in floats for value in each.tolist()):
                    self._is_measure = True
                    return
                row = first + int(a.owners()[at])
                self._postponed = self._refusal(row, x, y)
                if not (self._is_index and {row, row + 1} & {_plain(x), _plain(y)}):
                    raise self._postponed
                break
        if self._postponed:
            sums = [sum(hash(str(value)) for value in each.tolist()) for each in (ours, theirs)]
            self._balance += sums[0] - sums[1]

    def check_end(self) -> None:
        if self._postponed and not self._balance:
            raise self._postponed


def _spare(file: File, name: str, lines: int | None) -> tuple[int | None, bool]:
    """Its axes, if it may hold ids; and whether it has floats, as R and pandas can make of them."""
    if name not in file.names:
        return 1, False
    column, *others = file.columns_by_name[name]
    if file.is_table and not others and column not in file.roles and file.kind(column) == "float":
        return 1, True
    return spare_axes(file, name, lines), False


def shared_columns(
    lines: Mapping[File, int | None], used: Collection[tuple[File, str]], job: Job
) -> Iterator[Shared]:
    """`lines` has the files whose lines are paired, and how many each has if that is known."""

    def by_plain_name(file: File) -> dict[str, str]:
        own = file.names[:-1] if file.is_run else file.names  # Its tag only names the system.
        names = reversed([*own, *ranges_of(file)])
        plain = {name: name.strip().casefold() for name in names if (file, name) not in used}
        return {"" if key in _INDEX_NAMES else key: name for name, key in plain.items()}

    named = [file for file in lines if file.has_header]
    if len(named) < 2 or job.hints.pair_by_position:
        return
    names = {file: by_plain_name(file) for file in named}
    for a, b in combinations(names, 2):
        for key in sorted(names[a].keys() & names[b].keys(), key=lambda key: (len(key), key)):
            ours, theirs = names[a][key], names[b][key]
            axes, floats = zip(_spare(a, ours, lines[a]), _spare(b, theirs, lines[b]), strict=True)
            if axes[0] and axes[0] == axes[1] and not all(floats):
                pair = find(a, Location("", ours), "keys"), find(b, Location("", theirs), "keys")
                yield Shared(*pair, floats, not key, job.spelling)


def shared_ids(
    streamed: Mapping[str, Columns], used: Collection[tuple[File, str]], job: Job
) -> Iterator[Shared]:
    """Another file may say which entries its values are for, and results which query's they are."""

    def among(uses: Sequence[str], name: str, ours: Columns) -> Iterator[Shared]:
        for file in dict.fromkeys(streamed[use].file for use in uses if use in streamed):
            is_spare = file is not ours.file and (file, name) not in used
            if is_spare and file.has_header and name in file.names:
                theirs = find(file, Location("", name), ours.role)
                if len(ours.shape) == len(theirs.shape):
                    yield Shared(ours, theirs, (False, False), False, job.spelling)

    if job.hints.pair_by_position:
        return
    if (ids := streamed.get("ids")) and len(ids.keys) == 1 and ids.file.has_header:
        yield from among(("mask", "where"), ids.keys[0], ids)
    if (ids := streamed.get("query_ids")) and "query_id" not in streamed["first"].file.names:
        yield from among(("targets", "levels", "sparse_targets"), "query_id", ids)


def inputs_of(shared: Iterable[Shared]) -> dict[str, Columns]:
    return {name: columns for each in shared for name, columns in each.inputs.items()}


def compared(batches: Iterable[Aligned], shared: Iterable[Shared]) -> Iterator[Aligned]:
    comparisons = list(map(_Comparison, shared))
    for batch in batches:
        for each in comparisons:
            each.compare(batch)
        yield batch
    for each in comparisons:
        each.check_end()


def compare_now(shared: Sequence[Shared]) -> None:
    for _ in compared(read(feeds_of(inputs_of(shared))), shared) if shared else ():
        pass
