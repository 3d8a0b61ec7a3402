"""Numbers, and lists of them, from cells of text."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import from_numpy, leaf_values
from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.formats.contents import Content
from mep_cli.formats.text.cell_kinds import INTEGER, MINUS, NULLS, cell_kind
from mep_cli.rules.errors import MepError

Decimal = Literal["point", "comma", "either"]
# The error for the cell at an index, given what is wrong with it.
Complaint = Callable[[int, str], MepError]

_NESTING = re.compile(r"[\[\]]|\bnull\b|\bNone\b")


def strings(texts: Sequence[str]) -> pa.Array:
    """As `pa.array`, which would import pandas."""
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def flags(array: pa.Array) -> np.ndarray:
    return leaf_values(array)[0]


def are_filled(cells: pa.Array) -> np.ndarray:
    return leaf_values(pc.binary_length(cells))[0] > 0


def _first_failure(cells: pa.Array) -> int:
    lo, hi = 0, len(cells)
    while hi - lo > 1:
        middle = (lo + hi) // 2
        try:
            cells[lo:middle].cast(pa.float64())
            lo = middle
        except pa.ArrowInvalid:
            hi = middle
    return lo


def _parse_integers(cells: pa.Array, decimal: Decimal, complain: Complaint) -> Block:
    """Exactly, since a float64 holds only those up to 2^53."""
    with suppress(pa.ArrowInvalid):
        return Block(leaf_values(pc.ascii_trim_whitespace(cells).cast(pa.int64()))[0], ())
    near = parse_numbers(cells, "numbers", decimal, complain).values
    missing, is_large = np.isnan(near), np.abs(near) >= 2**53
    values = np.where(missing | is_large, 0, near).astype(np.int64)
    for at in map(int, np.flatnonzero(~missing & (values != near))):
        cell = cells[at].as_py().strip()
        if not (is_large[at] and INTEGER.fullmatch(cell) and abs(int(cell)) < 2**63):
            raise complain(at, f"{cell[:40]!r} is not an id like those on the first lines")
        values[at] = int(cell)
    return Block(values, (), missing if missing.any() else None)


def parse_numbers(
    cells: pa.Array, content: Content, decimal: Decimal, complain: Complaint
) -> Block:
    """One value a cell: float64, but int64 for ids."""
    if content == "ids":
        return _parse_integers(cells, decimal, complain)
    cleaned = cells
    if decimal != "point":
        if decimal == "comma" and (dotted := flags(pc.match_substring(cells, "."))).any():
            at = int(dotted.argmax())
            raise complain(at, f"{cells[at].as_py()[:40]!r} has a point among decimal commas")
        cleaned = pc.replace_substring(cells, ",", ".")
    try:
        return Block(leaf_values(cleaned.cast(pa.float64()))[0], ())
    except pa.ArrowInvalid:
        cleaned = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cleaned)), MINUS, "-")
    # How NumPy 2 prints the numbers of list(row).
    cleaned = pc.replace_substring_regex(cleaned, r"^np\.\w+\((.+)\)$", r"\1")
    if content == "mask":
        for word, digit in (("^true$", "1"), ("^false$", "0")):
            cleaned = pc.replace_substring_regex(cleaned, word, digit)
    missing = flags(pc.is_in(cleaned, value_set=strings(NULLS)))
    cleaned = pc.if_else(from_numpy(missing), strings(["nan"])[0], cleaned)
    try:
        values = leaf_values(cleaned.cast(pa.float64()))[0]
    except pa.ArrowInvalid:
        at = _first_failure(cleaned)
        cell = cells[at].as_py()
        if "..." in cell:
            raise complain(
                at, "the list was cut with '...' when it was printed; save array.tolist() instead"
            ) from None
        problem = f"{cell[:40]!r} is not a number"
        if content == "labels" and re.fullmatch(r"\s*\d+([\s,;|]+\d+)+\s*", cell):
            problem += "; several labels go in a list, as in [0, 1]"
        raise complain(at, problem) from None
    return Block(values, (), missing if missing.any() else None)


def _sublists(body: str) -> list[str] | None:
    """The lists and nulls directly inside a list, or None if it holds anything else."""
    parts, depth, start, between = [], 0, 0, []
    for token in _NESTING.finditer(body):
        if depth == 0:
            between.append(body[start : token.start()])
            start = token.start()
        depth += {"[": 1, "]": -1}.get(token[0], 0)
        if depth == 0:
            parts.append(body[start : token.end()])
            start = token.end()
    return None if depth or "".join([*between, body[start:]]).strip(", \t\r\n") else parts


def parse_lists(cells: pa.Array, depth: int, content: Content, complain: Complaint) -> Block:
    """Lists nested `depth` deep, as JSON, Python or NumPy prints them."""
    cells = pc.utf8_trim_whitespace(cells)
    bracketed = flags(pc.starts_with(cells, "[")) & flags(pc.ends_with(cells, "]"))
    null = np.zeros(len(cells), bool)
    if bracketed.all():
        bodies = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(cells, 1, -1))
    else:
        originals, may_be_bare = cells.to_pylist(), content in ("labels", "ids") and depth == 1
        for at in map(int, np.flatnonzero(~bracketed)):
            null[at] = originals[at].lower() in (*NULLS, "nan")
            # One label may stand without brackets among lists of several.
            if not null[at] and not (may_be_bare and cell_kind(originals[at]) == "int"):
                raise complain(at, f"{originals[at][:40]!r} is not a whole list")
            if null[at]:
                originals[at] = ""
        pairs = zip(originals, bracketed, strict=True)
        bodies = strings([cell[1:-1].strip() if is_list else cell for cell, is_list in pairs])

    if depth > 1:
        nested = [_sublists(body) for body in bodies.to_pylist()]
        if None in nested:
            raise complain(nested.index(None), f"the lists are not all nested {depth} deep")
        lengths = np.array([len(parts or ()) for parts in nested], np.int64)
        elements = strings([part for parts in nested for part in parts or ()])
    else:
        elements, lengths = _split_elements(bodies, complain)
    ends = np.cumsum(lengths)

    def inner(at: int, problem: str) -> MepError:
        return complain(int(np.searchsorted(ends, at, side="right")), problem)

    block = (
        parse_lists(elements, depth - 1, content, inner)
        if depth > 1
        else parse_numbers(elements, content, "point", inner)
    )
    axis = Axis(len(cells), lengths, null if null.any() else None)
    return Block(block.values, (axis, *block.axes), block.missing)


def _split_elements(bodies: pa.Array, complain: Complaint) -> tuple[pa.Array, np.ndarray]:
    filled = are_filled(bodies)
    commas = from_numpy(flags(pc.match_substring(bodies, ",")))
    lists = pc.split_pattern(bodies, ",")
    if (filled & ~flags(commas)).any():
        lists = pc.if_else(commas, lists, pc.utf8_split_whitespace(bodies))
    if not filled.all():
        lists = lists.filter(from_numpy(filled))
    lengths = np.zeros(len(bodies), np.int64)
    lengths[filled] = leaf_values(lists.value_lengths())[0]
    elements = pc.ascii_trim_whitespace(lists.flatten())
    if (gaps := ~are_filled(elements)).any():
        at = np.searchsorted(np.cumsum(lengths), gaps.argmax(), side="right")
        raise complain(int(at), "the list has a comma with no value beside it")
    return elements, lengths
