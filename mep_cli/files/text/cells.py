"""Cells of text: what they hold, and numbers and lists from them and to them."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.files.lists import (
    as_lists,
    elements_of,
    from_numpy,
    is_list,
    lengths_of,
    nulls_of,
    offsets_of,
    strings,
    to_numpy,
)
from mep_cli.files.roles import ID_ROLES, LABEL_ROLES, Kind, Role
from mep_cli.rules.errors import MepError
from mep_cli.rules.words import NULLS

CellKind = Literal["empty", "int", "float", "bool", "list", "text"]
Decimal = Literal["point", "comma", "either"]
Complaint = Callable[[int, str], MepError]  # The error for the cell at an index, and its fault.

_MINUS = "\N{MINUS SIGN}"
_INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(([0-9]+(\.[0-9]*|,[0-9]+)?|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")
_LIST = re.compile(r"\[[\[\]\s,]*($|[-+.0-9]|np\.|(null|none|nan|inf|infinity|true|false)\b)")
_SEVERAL_LISTS = re.compile(r"\[(?!\s*(null|None))[^\[\]]*\].*\[")
# The plainest, and those of accountants, which are refused by name rather than carried as words.
_SURE_FLOAT = re.compile(r"\s*([-+]?[0-9]+[.,][0-9]+( ?[-%])?|\([0-9.,]+\))\s*")
_NESTING = re.compile(r"[\[\]]|\bnull\b|\bNone\b")


def cell_kind(cell: str) -> CellKind:
    cell = cell.strip()
    if cell.startswith("["):
        opens = cell.endswith("]") and _LIST.match(cell[:4096].lower())
        return "list" if opens and not _SEVERAL_LISTS.match(cell) else "text"
    cell = cell.lower().replace(_MINUS, "-")
    if cell in NULLS:
        return "empty"
    if _INTEGER.fullmatch(cell):
        return "int"
    if _FLOAT.fullmatch(cell):
        return "float"
    return "bool" if cell in ("true", "false") else "text"


def is_value(cell: str) -> bool:
    return cell_kind(cell) not in ("empty", "text")


def column_kind(cells: Iterable[str]) -> Kind:
    """What most of the cells are. One typo does not make a column text."""
    kinds = {"empty": 0, "int": 0, "float": 0, "bool": 0, "list": 0, "text": 0}
    for cell in cells:
        kinds["float" if _SURE_FLOAT.fullmatch(cell) else cell_kind(cell)] += 1
        if kinds["float"] > 8 and not kinds["text"]:
            break
    filled = sum(kinds.values()) - kinds["empty"]
    if 2 * kinds["text"] > filled and 5 * kinds["float"] < filled:
        return "text"
    broadest_first: tuple[Kind, ...] = ("list", "float", "int", "bool")
    return next((kind for kind in broadest_first if kinds[kind]), "null")


def bracket_depth(cell: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[\[\]]", cell):
        depth += 1 if bracket == "[" else -1
        deepest = max(deepest, depth)
    return deepest


def list_depth(cell: str) -> int:
    """0 unless it is a printed list of numbers."""
    return bracket_depth(cell) if cell_kind(cell) == "list" else 0


def scalar(text: str | None) -> pa.Scalar:
    """As `pa.scalar`, which would import pandas."""
    return strings([text or ""], np.array([text is None]))[0]


def put(cells: pa.Array, where: np.ndarray | None, other: pa.Array | str | None) -> pa.Array:
    if where is None or not where.any():
        return cells
    other = other if isinstance(other, pa.Array) else scalar(other)
    return pc.if_else(from_numpy(where).cast(pa.bool_()), other, cells)


def end_to_end(cells: pa.Array) -> memoryview:
    """The bytes of large strings, without a copy."""
    _, offsets, data = cells.buffers()
    if not len(cells):
        return memoryview(b"")
    first, last = np.frombuffer(offsets, np.int64)[[cells.offset, cells.offset + len(cells)]]
    return memoryview(data or b"")[first:last]


def any_has(cells: pa.Array, signs: str) -> bool:
    """Many times as fast as asking each cell."""
    data = bytes(end_to_end(cells))
    return any(sign.encode() in data for sign in signs)


def count_of(data: bytes, sign: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(sign)))


def are_empty(cells: pa.Array) -> np.ndarray:
    return to_numpy(pc.binary_length(cells)) == 0


def _spans(data: bytes, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def split_lines(data: bytes) -> pa.Array:
    """The strings before each line feed."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    return pc.binary_slice(_spans(data, np.append(0, ends)), 0, -1).view(pa.large_string())


def without_ends(cells: pa.Array) -> pa.Array:
    """Without the quotes or brackets around each."""
    return pc.binary_slice(cells.view(pa.large_binary()), 1, -1).view(pa.large_string())


def _first_failure(cells: pa.Array) -> int:
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(pa.float64())
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low


def _parse_integers(cells: pa.Array, role: Role, decimal: Decimal, complain: Complaint) -> pa.Array:
    """Exactly, since a float64 holds only those up to 2^53."""
    with suppress(pa.ArrowInvalid):
        return pc.ascii_trim_whitespace(cells).cast(pa.int64())
    hint = "; if it names a class, add --labels-are names" * (role == "names")
    near = to_numpy(parse_numbers(cells, "numbers", decimal, lambda at, p: complain(at, p + hint)))
    nulls, is_large = np.isnan(near), np.abs(near) >= 2**53
    values = np.where(nulls | is_large, 0, near).astype(np.int64)
    for at in map(int, np.flatnonzero(~nulls & (values != near))):
        cell = cells[at].as_py().strip()
        if not (is_large[at] and _INTEGER.fullmatch(cell) and abs(int(cell[:99])) < 2**63):
            raise complain(at, f"{cell[:40]!r} is not an id like those on the first lines{hint}")
        values[at] = int(cell)
    return from_numpy(values, nulls)


def parse_numbers(cells: pa.Array, role: Role, decimal: Decimal, complain: Complaint) -> pa.Array:
    """One value a cell: float64, but int64 for ids."""
    if role in ID_ROLES:
        return _parse_integers(cells, role, decimal, complain)
    if decimal == "comma" and any_has(cells, "."):
        at = int(to_numpy(pc.match_substring(cells, ".")).argmax())
        raise complain(at, f"{cells[at].as_py()[:40]!r} has a point among decimal commas")
    cleaned = cells if decimal == "point" else pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        return cleaned.cast(pa.float64())
    cleaned = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cleaned)), _MINUS, "-")
    # How NumPy 2 prints the numbers of list(row).
    cleaned = pc.replace_substring_regex(cleaned, r"^np\.\w+\((.+)\)$", r"\1")
    if role == "mask":
        for word, digit in (("^true$", "1"), ("^false$", "0")):
            cleaned = pc.replace_substring_regex(cleaned, word, digit)
    cleaned = put(cleaned, to_numpy(pc.is_in(cleaned, value_set=strings(NULLS))), None)
    with suppress(pa.ArrowInvalid):
        return cleaned.cast(pa.float64())
    at = _first_failure(cleaned)
    cell = cells[at].as_py()
    problem = f"{cell[:40]!r} is not a number"
    if role == "labels" and re.fullmatch(r"\s*\d+([\s,;|]+\d+)+\s*", cell):
        problem += "; several labels go in a list, as in [0, 1]"
    if "..." in cell:
        problem = "the list was cut with '...' when it was printed; save array.tolist() instead"
    raise complain(at, problem)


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


def _split_numbers(bodies: pa.Array, complain: Complaint) -> tuple[pa.Array, np.ndarray]:
    """At commas or, in a list that has none, at spaces."""
    bodies = put(bodies, are_empty(bodies), None)
    lists = pc.split_pattern(bodies, ",")
    if (lengths_of(lists) == 1).any():
        lists = put(lists, lengths_of(lists) == 1, pc.utf8_split_whitespace(bodies))
    elements, lengths = elements_of(lists), lengths_of(lists)
    if any_has(bodies, " \t\r\n"):
        elements = pc.ascii_trim_whitespace(elements)
    if (gaps := are_empty(elements)).any():
        at = np.searchsorted(np.cumsum(lengths), gaps.argmax(), side="right")
        raise complain(int(at), "the list has a comma with no value beside it")
    return elements, lengths


def parse_lists(cells: pa.Array, depth: int, role: Role, complain: Complaint) -> pa.Array:
    """Lists of numbers, nested `depth` deep, as JSON, Python or NumPy prints them."""
    cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    is_whole = to_numpy(pc.starts_with(cells, "[")) & to_numpy(pc.ends_with(cells, "]"))
    nulls = np.zeros(len(cells), bool)
    for at in map(int, np.flatnonzero(~is_whole)):
        cell = cells[at].as_py() or ""
        nulls[at] = cell.lower() in (*NULLS, "nan")
        # One label may stand without brackets among lists of several.
        may_be_bare = role in (*LABEL_ROLES, "ids") and depth == 1 and cell_kind(cell) == "int"
        if not (nulls[at] or may_be_bare):
            raise complain(at, f"{cell[:40]!r} is not a whole list")
    bodies = pc.utf8_trim_whitespace(without_ends(put(cells, ~is_whole, "[]")))
    bodies = put(bodies, ~(is_whole | nulls), cells)

    def inner(at: int, problem: str) -> MepError:
        return complain(int(np.searchsorted(np.cumsum(lengths), at, side="right")), problem)

    if depth == 1:
        elements, lengths = _split_numbers(bodies, complain)
        elements = parse_numbers(elements, role, "point", inner)
    else:
        nested = [_sublists(body) for body in bodies.to_pylist()]
        if None in nested:
            raise complain(nested.index(None), f"the lists are not all nested {depth} deep")
        lengths = np.array([len(parts or ()) for parts in nested], np.int64)
        elements = strings([part for parts in nested for part in parts or ()])
        elements = parse_lists(elements, depth - 1, role, inner)
    return as_lists(elements, len(cells), lengths, nulls if nulls.any() else None)


def glue(*parts: pa.Array | pa.Scalar | str, between: str = "") -> pa.Array:
    """Line by line. A null counts as empty."""
    arrays = (scalar(part) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*arrays, scalar(between), null_handling="replace")


def float_text(columns: Sequence[pa.Array], null: str, is_json: bool) -> bytes:
    """One list of all their values, line by line.

    A float gets its float64 digits. The shorter ones of a float32 could break the margin.
    """
    runs = (pa.concat_arrays(list(run)) for _, run in groupby(columns, attrgetter("type")))
    with np.errstate(invalid="ignore"):
        values = np.concatenate(list(map(to_numpy, runs)), dtype=np.float64)
    values = np.ascontiguousarray(values.reshape(len(columns), len(columns[0])).T)
    # Finding the digits is the largest part of the work, and pyarrow takes three times as long.
    text = orjson.dumps(values.reshape(-1), option=orjson.OPT_SERIALIZE_NUMPY)
    if np.isfinite(values).all():
        return text
    kinds = np.select([values == np.inf, values == -np.inf], [1, 2])
    for index, column in enumerate(columns):
        if column.null_count:
            kinds[nulls_of(column), index] = 3
    words = ("NaN", "Infinity", "-Infinity", null) if is_json else ("nan", "inf", "-inf", null)
    missing = [words[kind].encode() for kind in kinds[~np.isfinite(values)].tolist()]
    return text.replace(b"null", b"%b") % tuple(missing)


def split_floats(text: bytes, counts: np.ndarray | None = None, sign: str = ",") -> pa.Array:
    """What `float_text` gave, as a string for each value, or for runs of so many."""
    signs = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(sign))
    starts = np.concatenate([[0], signs, [len(text) - 1]])
    starts = starts if counts is None else starts[offsets_of(counts)]
    return pc.binary_slice(_spans(text, starts), 1, len(text)).view(pa.large_string())


def printed(values: pa.Array) -> pa.Array:
    """Numbers, or lists of them, as JSON. Only the lines that are null stay null."""
    if pa.types.is_integer(values.type):
        return values.cast(pa.large_string())
    if not is_list(values.type):
        return put(
            split_floats(float_text([values], "", True))[: len(values)], nulls_of(values), None
        )
    elements, lengths = elements_of(values), np.array(lengths_of(values))
    if pa.types.is_floating(elements.type):
        text = float_text([elements], "null", True).replace(b",", b", ")
        bodies = pc.ascii_ltrim(split_floats(text, lengths), " ")
    else:
        cells = put(printed(elements), nulls_of(elements), "null")
        bodies = pc.binary_join(as_lists(cells, len(values), lengths), scalar(", "))
    return put(glue("[", bodies, "]"), nulls_of(values), None)
