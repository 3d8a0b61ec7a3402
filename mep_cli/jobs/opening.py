"""Opens a job's inputs, and checks all that their shapes can tell before a value is read."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from mep_cli.formats.base import CHUNK_BYTES, Array, ChunkSize, File, Role, TextOptions
from mep_cli.formats.registry import open_file
from mep_cli.formats.stream import Input
from mep_cli.jobs.sources import Inputs, Source, Use
from mep_cli.rules import marks
from mep_cli.rules.dtypes import target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes
from mep_cli.rules.marks import Terms, show_shape

_ROLES: dict[Use, Role] = {
    "first": "scores",
    "reference": "scores",
    "mask": "mask",
    "where": "mask",
    "labels": "labels",
    "groups": "groups",
    "column_groups": "groups",
}


def terms_of(array: Array) -> Terms:
    return Terms(array.name, mask="--mask", labels="--labels")


@dataclass
class Opened:
    arrays: dict[Use, Array]
    size: ChunkSize
    files: list[File]

    def __post_init__(self) -> None:
        first = self.first
        self.dtype: np.dtype = target_dtype(first.dtype, first.name)
        self.shape = first.shape  # As stored, whatever is flattened later.
        self.shared: set[Use] = set()  # Masks that are one row for all.
        if not first.shape:
            raise MepError(f"{first.name}: is a single number. Scores need an axis of classes.")
        check_classes(first.shape[-1] or 0, first.name)
        if first.shape[-1] == 0 and 0 not in first.shape[:-1]:
            raise MepError(f"{first.name}: its rows are empty. Rows run along the last axis.")
        if len(first.shape) == 1:
            self._as_one_row(self.arrays)
        elif first.shape[:-1] in ((1,), (None,)):  # A table has no way to hold a 1-D array.
            ranks = {"reference": 1, "labels": 0}
            self._as_one_row([u for u, a in self.arrays.items() if len(a.shape) == ranks.get(u)])
        self._check_shapes()
        others = (array for use, array in self.arrays.items() if use not in self.shared)
        # If another file has a record for each row, a header taken for a row shows in the counts.
        if first.file.first_row_is_doubtful and all(array.file is first.file for array in others):
            raise MepError(
                f"{first.file.name}: cannot tell whether its first line of integers is a row or "
                "column names. Add --header or --no-header."
            )

    @property
    def first(self) -> Array:
        return self.arrays["first"]

    @property
    def rows(self) -> int | None:
        leading = self.shape[:-1]
        return None if None in leading else math.prod(size or 0 for size in leading)

    @property
    def notes(self) -> list[str]:
        return [note for file in self.files for note in file.notes]

    @property
    def is_on_disk(self) -> bool:
        """If so, no read can block for ever."""
        return all(file.source.can_seek for file in self.files)

    @property
    def is_small(self) -> bool:
        return self.is_on_disk and (self.first.file.source.size or 0) < CHUNK_BYTES

    def _as_one_row(self, uses: Iterable[Use]) -> None:
        for use in uses:
            array = self.arrays[use]
            if len(array.shape) <= 1 and _ROLES[use] != "groups":
                self.arrays[use] = array.flattened(0) or array

    def _check_shapes(self) -> None:
        shape = self.first.shape
        for use, array in self.arrays.items():
            if use in ("mask", "where") and marks.is_one_row_for_all(
                array.shape, shape, terms_of(array), may_share=not array.file.is_table
            ):
                self.shared.add(use)
            elif use == "labels":
                marks.has_label_axis(array.shape, shape, terms_of(array))
            elif use == "reference":
                target_dtype(array.dtype, array.name)
                if not marks.shapes_agree(array.shape, shape):
                    raise MepError(
                        f"{array.name}: shape {show_shape(array.shape)} is not that of the "
                        f"targets, {show_shape(shape)}. Give the scores that they were projected "
                        "from."
                    )

    def flatten(self) -> None:
        """Read by rows instead of by records where all arrays can, since a record may be huge."""
        leading = len(self.first.shape) - 1
        flat = {
            use: array.flattened(leading)
            for use, array in self.arrays.items()
            if use not in self.shared
        }
        if leading > 1 and "groups" not in flat and None not in flat.values():
            self.arrays |= {use: array for use, array in flat.items() if array}


def select_arrays(sources: Mapping[Use, Source], files: Mapping[str, File]) -> dict[Use, Array]:
    """Named arrays first, so that one without a name is found among those that are left."""
    arrays: dict[Use, Array] = {}
    for use, source in sorted(sources.items(), key=lambda item: item[1].name is None):
        file = files[source.path]
        taken = {key for array in arrays.values() if array.file is file for key in array.keys}
        arrays[use] = file.select(source.name, _ROLES[use], taken)
    return {use: arrays[use] for use in sources}


@contextmanager
def open_inputs(inputs: Inputs) -> Iterator[Opened]:
    with ExitStack() as stack:
        files: dict[str, File] = {}
        for use, source in inputs.sources.items():
            if source.path in files:
                continue
            names = files[inputs.first.path].header_names if files else None
            options = TextOptions(inputs.header, names, holds_scores=_ROLES[use] == "scores")
            raw = Input.open(source.path)
            if raw.can_seek:  # A thread may still be waiting on a pipe when we leave.
                stack.callback(raw.close)
            files[source.path] = open_file(raw, options)
        if inputs.header is not None and all(f.header_names is None for f in files.values()):
            raise MepError(
                "--header and --no-header are for CSV and the like, and no input is. Leave it out."
            )
        arrays = select_arrays(inputs.sources, files)
        for use in inputs.shared:
            if use != "column_groups" and set(arrays[use].shape[:-1]) - {1}:
                raise MepError(
                    f"{arrays[use].name}: one mask for all shards must be one row. "
                    "Otherwise give a folder with a file for each shard."
                )
        yield Opened(arrays, ChunkSize(inputs.chunk_rows), list(files.values()))
