"""How many rows of a Parquet row group can be decoded at once, going by its metadata."""

from collections.abc import Callable, Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.formats.interface import ReadPlan

# What one read may swell to, if its rows are as unlike the average as they can be.
_WORST_READ_BYTES = 32 * 2**20
# Where the metadata puts no such bound on a read, it takes no more rows than this.
_CAUTIOUS_ROWS = 512

# The batches of one leaf, read with its dictionary left as it is, given the rows of each.
ReadCoded = Callable[[int, int], Iterable[pa.RecordBatch]]


def _longest_string(array: pa.Array) -> int | None:
    """Of an array that has one leaf. None if it has no string."""
    import pyarrow.compute as pc  # It is slow to import, and small files do without it.

    if isinstance(array, pa.ExtensionArray):
        return _longest_string(array.storage)
    if pa.types.is_dictionary(array.type):
        return _longest_string(array.dictionary)
    if pa.types.is_struct(array.type):
        return _longest_string(array.field(0))
    if array.type.num_fields:
        return _longest_string(array.values)
    return pc.max(pc.binary_length(array.cast(pa.large_binary()))).as_py()


def _longest_repeated(leaf: int, rows: int, read_coded: ReadCoded) -> int | None:
    """The longest string in a leaf's dictionary. None if pyarrow cannot show that."""
    try:
        for batch in read_coded(leaf, rows):
            if (longest := _longest_string(batch.column(0))) is not None:
                return longest
    except (pa.ArrowException, OSError):  # Damage is reported when the rows are read.
        return None
    return 0


def rows_per_read(
    group: pq.RowGroupMetaData, leaves: Sequence[int], plan: ReadPlan, read_coded: ReadCoded
) -> int:
    rows = max(1, group.num_rows)
    chunks = {leaf: group.column(leaf) for leaf in leaves}
    total = sum(max(4 * c.num_values, c.total_uncompressed_size) for c in chunks.values())
    step = plan.items_per_block(total / rows, columns=len(leaves))
    cautious = min(step, _CAUTIOUS_ROWS)
    for leaf, chunk in chunks.items():
        is_string = chunk.physical_type == "BYTE_ARRAY"
        if total > _WORST_READ_BYTES and (is_string or chunk.num_values % rows):
            step = min(step, cautious)  # The long rows may all lie together.
        if not is_string or chunk.num_values * chunk.total_uncompressed_size < _WORST_READ_BYTES:
            continue
        # A string that is repeated takes next to no room in the file.
        if "DELTA_BYTE_ARRAY" in chunk.encodings:
            step = min(step, cautious)
        elif chunk.has_dictionary_page or any("DICT" in name for name in chunk.encodings):
            longest = _longest_repeated(leaf, cautious, read_coded)
            worst_row = max(1, (longest or 0) * chunk.num_values // rows)
            step = min(step, cautious if longest is None else _WORST_READ_BYTES // worst_row)
    return max(1, min(step, 2**31 - 1))
