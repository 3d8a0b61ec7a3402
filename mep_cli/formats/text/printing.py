"""Values as cells of text."""

import json
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import from_numpy, leaf_values
from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.formats.text.cells import strings
from mep_cli.rules.dtypes import FLOAT64, cast, is_float


def text(value: str) -> pa.Scalar:
    return strings([value])[0]


def glue(*parts: pa.Array | str, between: str = "") -> pa.Array:
    arrays = (text(part) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*arrays, text(between), null_handling="skip")


def put(cells: pa.Array, where: np.ndarray | None, value: str | pa.Array) -> pa.Array:
    if where is None or not where.any():
        return cells
    return pc.if_else(from_numpy(where), text(value) if isinstance(value, str) else value, cells)


def value_cells(block: Block, null: str, as_json: bool) -> pa.Array:
    """A float gets its float64 digits. The shorter ones of a float32 could break the margin."""
    if block.values.dtype.kind in "iu":
        return put(from_numpy(block.values).cast(pa.large_string()), block.missing, null)
    if not is_float(block.values.dtype):
        show = partial(json.dumps, default=plain, ensure_ascii=False) if as_json else plain
        return put(strings([show(word) for word in block.values.tolist()]), block.missing, null)
    values = cast(block.values, FLOAT64)
    cells = from_numpy(values).cast(pa.large_string())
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


def list_cells(block: Block) -> pa.Array:
    """Each item as a JSON list."""
    cells = value_cells(block, "null", as_json=True)
    for axis in reversed(block.axes):
        cells = put(glue("[", join_runs(cells, axis, ", "), "]"), axis.null, "null")
    return cells


def plain(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
