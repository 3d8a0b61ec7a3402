"""`stats --classes`: a table with a line for each class."""

import numpy as np
import pyarrow as pa

from mep_cli.checks.tally import Tally
from mep_cli.files import lists, paths
from mep_cli.files.file import Outline
from mep_cli.files.formats import FORMATS, Format, by_suffix, split_suffixes, writing_to
from mep_cli.files.tables.arrow import MemoryFile
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rules.errors import MepError


def format_of_table(path: str) -> Format:
    """CSV, unless its suffix says otherwise."""
    format_ = by_suffix(path) if split_suffixes(path)[1] else FORMATS["csv"]
    if not (path and format_ and format_.is_table) or paths.is_folder(path):
        raise MepError(
            "--classes writes a table. Name a file of .csv, .parquet or .jsonl, or - for standard "
            "output."
        )
    return format_


def _table(tally: Tally, names: ClassIds | None) -> pa.RecordBatch:
    positions = np.arange(tally.counts.shape[1])
    known = names.at(positions) if names else positions
    are_numbers = not known.dtype.hasobject and all(
        isinstance(label, int) and abs(label) < 2**63 for label in tally.unseen
    )
    classes = np.append(known, np.array(list(tally.unseen), known.dtype if are_numbers else object))
    columns = {"class": lists.from_numpy(classes)}
    columns |= {name: lists.from_numpy(own, own != own) for name, own in tally.by_class().items()}
    taken_for = tally.taken_for()
    columns["taken_for"] = lists.from_numpy(classes[taken_for], taken_for < 0)
    return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def write_classes(path: str, tally: Tally, names: ClassIds | None) -> None:
    table = _table(tally, names)
    outline = Outline(
        table.schema,
        MemoryFile(pa.Table.from_batches([table])),
        places=[None] * table.num_columns,
        results=range(table.num_columns),
        is_added=True,
        is_report=True,
    )
    with writing_to(path, format_of_table(path), outline, "--classes") as (writer, _):
        writer.write(table)
        writer.finish()
