"""Which inputs come in the same batches: the columns of one table do, and no two arrays."""

import math
from collections.abc import Iterator, Mapping

import pyarrow as pa

from mep_cli.files.columns import Columns
from mep_cli.plan.implied import PathColumn
from mep_cli.rows.read import Feed, read
from mep_cli.views.joined import Joined
from mep_cli.views.one_vector import OneVector
from mep_cli.views.view import Chain, View


def feeds_of(inputs: Mapping[str, Columns], axes: Mapping[str, int] | None = None) -> list[Feed]:
    """`axes` says how many axes of an array make its lines, if not one."""
    homes: dict[object, dict[str, Columns]] = {}
    for name, columns in inputs.items():
        home: object = columns.file if columns.file.is_table else name
        if isinstance(columns, PathColumn):  # It has as many lines as the first.
            home = next(iter(homes), home)
        homes.setdefault(home, {})[name] = columns
    feeds = []
    for together in homes.values():
        name, lead = next(iter(together.items()))
        own = (axes or {}).get(name, 1)
        lines = math.prod(n or 0 for n in lead.shape[:own]) if lead.is_array else lead.file.lines
        feeds.append(Feed(together, own, lines))
    return feeds


def read_alone(columns: Columns, views: View | None = None, axes: int = 1) -> Iterator[pa.Array]:
    """Folded, as the use "". A single value is one line."""
    views = views or Chain([Joined("", columns)] if columns.is_joined else [])
    batches = read(feeds_of({"": columns}, {"": min(axes, len(columns.shape))}))
    return (batch.values.column("") for batch in views.fold(batches))


def views_of_vectors(columns: Columns) -> Chain:
    """For a class matrix that is read alone."""
    if columns.is_joined:
        return Chain([Joined("", columns)])
    return Chain([OneVector("", columns.name)] if OneVector.fits(columns) else [])
