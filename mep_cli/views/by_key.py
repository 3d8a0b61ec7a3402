"""`--by`: each line has one entry, and consecutive lines with an equal key make a row."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.columns import Columns
from mep_cli.files.results import Result
from mep_cli.rows.chunk import Batch
from mep_cli.rows.inputs import USES
from mep_cli.rows.keys import key_changes, show_key
from mep_cli.rows.read import Aligned, joined
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes
from mep_cli.rules.marks import Shape
from mep_cli.rules.spelling import Spelling
from mep_cli.views.view import Unfolding, View


class _Seen:
    """The keys so far: the one thing that grows with the file. An integer takes 8 bytes."""

    def __init__(self) -> None:
        self._words: set[object] = set()
        self._runs: list[np.ndarray] = []  # Each is sorted, and longer than the next.

    def _add_numbers(self, numbers: np.ndarray) -> np.ndarray:
        order = np.argsort(numbers, kind="stable")
        run = numbers[order]
        is_old = np.append(False, run[1:] == run[:-1])[: len(run)]
        for older in self._runs:
            is_old |= older[np.minimum(np.searchsorted(older, run), len(older) - 1)] == run
        while self._runs and len(self._runs[-1]) <= len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort()
        self._runs += [run] if len(run) else []
        return order[is_old]

    def add(self, keys: np.ndarray) -> int | None:
        """Returns the place of the first that has been here before."""
        if keys.dtype.kind in "iu":
            return min(self._add_numbers(keys.astype(np.uint64)), default=None)
        numbers, old = {}, []
        for at, key in enumerate(keys.tolist()):
            is_digits = isinstance(key, str) and key.isascii() and key.isdigit()
            if is_digits and len(key) < 20 and key[0] != "0":
                numbers[at] = int(key)
            elif key in self._words:
                old.append(at)
            else:
                self._words.add(key)
        again = self._add_numbers(np.array(list(numbers.values()), np.uint64))
        return min([*old, *np.array(list(numbers), int)[again]], default=None)


def _keys(batch: Aligned, dtype: np.dtype, name: str, first_line: int) -> np.ndarray:
    given = Lists.of(batch.values.column("by"), dtype)
    if given.width != 1:
        raise MepError(f"{name}: each line must have one value here. Name a column of keys.")
    null = np.isnan(given.values) if is_float(dtype) else given.missing
    if null is not None and null.any():
        raise MepError(
            f"{name}: entry {first_line + int(null.argmax())} has no key. "
            "Give every line one, or remove those without."
        )
    return given.values


def _regrouped(batches: Iterable[Aligned], dtype: np.dtype, name: str) -> Iterator[Aligned]:
    """Batches that end where a row ends. So a row is held until the next one starts."""
    seen, lines = _Seen(), 0
    held: list[pa.RecordBatch] = []
    carried: list[pa.RecordBatch] = []
    starts, keys = np.empty(0, np.int64), np.empty(0, dtype)  # Of the rows that are held.

    def hold(batch: Aligned, start: int, stop: int) -> None:
        if start < stop:
            held.append(batch.values.slice(start, stop - start))
            carried.extend(part.slice(start, stop - start) for part in batch.carried)

    for batch in batches:
        own = _keys(batch, dtype, name, lines)
        new = key_changes(own)
        if not len(keys) or own[0] != keys[-1]:
            new = np.append(0, new)
        if (at := seen.add(own[new])) is not None:
            raise MepError(
                f"{name}: the key {show_key(own[new].tolist()[at])} comes back at entry "
                f"{lines + new[at]}, after other keys. Sort the lines by it, with a stable sort, "
                "so that those of a row are together."
            )
        starts, keys = np.append(starts, lines + new), np.append(keys, own[new])
        last = int(new[-1]) if len(new) else 0
        hold(batch, 0, last)
        if len(starts) > 1:
            yield Aligned(joined(held), carried, spans=np.diff(starts), keys=keys[:-1])
            held, carried, starts, keys = [], [], starts[-1:], keys[-1:]
        hold(batch, last, len(own))
        lines += len(own)
        check_classes(lines - int(starts[0]), name)
    if held:
        yield Aligned(joined(held), carried, spans=lines - starts, keys=keys)


class ByKey(View):
    cuts = "lines"

    def __init__(self, inputs: Mapping[str, Columns], spelling: Spelling) -> None:
        self._key, self._spelling = inputs["by"], spelling
        self._inputs = {use: columns for use, columns in inputs.items() if use != "by"}
        self.says = f"Consecutive lines with one key in {self._key.name} make a row"
        self.goes_on = f"a row of {spelling.option('by')}"
        for use in (use for use, columns in self._inputs.items() if columns.is_joined):
            raise self._not_single(use)

    def shape(self, use: str, stored: Shape) -> Shape:
        return {"entry": (None, None), "pair": (None, 2)}.get(USES[use].extent, (None,))

    def stored_shape(self, by_row: Shape) -> Shape:
        return (self._inputs["first"].shape[0], *by_row[1:])

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        for batch in _regrouped(batches, self._key.dtype, self._key.name):
            rows = [self._folded(batch, use) for use in self._inputs]
            yield replace(batch, values=pa.RecordBatch.from_arrays(rows, list(self._inputs)))

    def _not_single(self, use: str) -> MepError:
        wanted = "a floor and a ceiling" if USES[use].extent == "pair" else "one value"
        return MepError(
            f"{self._inputs[use].name}: with {self._spelling.option('by')}, each line must have "
            f"{wanted} here. Name one column of single values."
        )

    def _folded(self, batch: Aligned, use: str) -> pa.Array:
        """An input that has a value for each row repeats it on each of its lines."""
        array, spans, extent = batch.values.column(use), batch.spans, USES[use].extent
        assert spans is not None and batch.keys is not None
        if extent == "entry" and not lists.is_list(array.type):
            return lists.as_lists(array, len(spans), spans)
        lines = Lists.of(array, self._inputs[use].dtype)
        if lines.width != (2 if extent == "pair" else 1):
            raise self._not_single(use)
        if extent == "entry":
            return lists.as_lists(lists.from_numpy(lines.values, lines.missing), len(spans), spans)
        starts = lists.offsets_of(spans)[:-1]
        nulls = np.zeros(len(lines.values), bool) if lines.missing is None else lines.missing
        for each in (lines.padded(), nulls.reshape(len(lines), -1)):
            first = each[starts].repeat(spans, axis=0)
            differ = (first != each) & ((first == first) | (each == each))
            for line in np.flatnonzero(differ.any(axis=1))[:1]:
                raise self._differs(use, batch.keys.repeat(spans).tolist()[line])
        return lists.taken(array, starts)

    def _differs(self, use: str, key: object) -> MepError:
        fix = "Repeat the row's value on each of its lines."
        if use == "labels":
            fix += f" A column of 0 and 1 goes to {self._spelling.option('mask')}."
        name = self._inputs[use].name
        return MepError(f"{name}: differs between the lines of key {show_key(key)}. {fix}")

    def unfold(self, batch: Batch, out: Unfolding) -> Unfolding:
        spans = batch.aligned.spans
        assert spans is not None

        def on_lines(result: Result, rows: pa.Array) -> pa.Array:
            if not result.is_like_origin:  # Each line gets its row's.
                return lists.taken(rows, np.arange(len(spans)).repeat(spans))
            lines = lists.elements_of(rows)
            for size in reversed(result.line_shape):  # Each value may be in a list of one.
                lines = lists.as_lists(lines, len(lines), size or np.ones(len(lines), np.int64))
            return lines

        return out._replace(columns=list(map(on_lines, out.results, out.columns)))
