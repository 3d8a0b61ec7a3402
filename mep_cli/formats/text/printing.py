"""Values as cells of text."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import from_numpy, leaf_values
from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.formats.text.cells import strings
from mep_cli.rules.dtypes import FLOAT64, cast, is_float

_LEAST_VALUES_PER_THREAD = 2**14


def text(value: str) -> pa.Scalar:
    return strings([value])[0]


def glue(*parts: pa.Array | str) -> pa.Array:
    arrays = (text(part) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*arrays, text(""), null_handling="skip")


def put(cells: pa.Array, where: np.ndarray | None, value: str | pa.Array) -> pa.Array:
    if where is None or not where.any():
        return cells
    return pc.if_else(from_numpy(where), text(value) if isinstance(value, str) else value, cells)


@cache
def _printers(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(pa.cpu_count())


def _digits(values: np.ndarray) -> pa.Array:
    """Finding them is half of all the work on a text, so several threads share it."""
    threads = min(pa.cpu_count(), len(values) // _LEAST_VALUES_PER_THREAD)
    if threads < 2:
        return from_numpy(values).cast(pa.large_string())
    parts = map(from_numpy, np.array_split(values, threads))
    printed = _printers(os.getpid()).map(lambda part: part.cast(pa.large_string()), parts)
    return pa.concat_arrays(list(printed))


def value_cells(block: Block, null: str, as_json: bool) -> pa.Array:
    """A float gets its float64 digits. The shorter ones of a float32 could break the margin."""
    if block.values.dtype.kind in "iu":
        return put(from_numpy(block.values).cast(pa.large_string()), block.missing, null)
    if not is_float(block.values.dtype):
        show = partial(json.dumps, default=plain, ensure_ascii=False) if as_json else plain
        return put(strings([show(word) for word in block.values.tolist()]), block.missing, null)
    values = cast(block.values, FLOAT64)
    cells = _digits(values)
    with np.errstate(invalid="ignore"):
        whole = np.isfinite(values) & (values == np.floor(values))
    if whole.any():  # Without a point, a reader would take the column for integers.
        cells = put(
            cells, whole & ~leaf_values(pc.match_substring(cells, "e"))[0], glue(cells, ".0")
        )
    if as_json:
        cells = put(put(cells, values == np.inf, "Infinity"), values == -np.inf, "-Infinity")
        cells = put(cells, np.isnan(values), "NaN")
    return put(cells, block.missing, null)


def join_runs(cells: pa.Array, axis: Axis, between: str) -> pa.Array:
    """One text for each list of the axis."""
    offsets = from_numpy(offsets_of(axis.lengths))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, cells), text(between))


def end_to_end(cells: pa.Array) -> memoryview:
    """The bytes of all, without a copy."""
    _, offsets, data = cells.buffers()
    first, last = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return memoryview(data or b"")[first:last]


def list_cells(block: Block) -> pa.Array:
    """Each item as a JSON list."""
    cells = value_cells(block, "null", as_json=True)
    for axis in reversed(block.axes):
        cells = put(glue("[", join_runs(cells, axis, ", "), "]"), axis.null, "null")
    return cells


def plain(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
