"""What `fit`, `repair` and `tune` share: they gather their rows, and the first two write a head."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mep_cli.commands.reports import Report, check_apart
from mep_cli.commands.row_table import WaitingTable
from mep_cli.engine.choice import products_on
from mep_cli.files import paths
from mep_cli.files.file import File
from mep_cli.files.formats import by_suffix, split_suffixes
from mep_cli.heads.ascent import Tools
from mep_cli.heads.state import ClassLists
from mep_cli.job.options import RunOptions
from mep_cli.kernels.native import loader
from mep_cli.plan.order import names_classes
from mep_cli.plan.plan import Plan, Reading
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Location, Sources
from mep_cli.rows import values
from mep_cli.rows.chunk import Batch
from mep_cli.rows.doubts import Doubts
from mep_cli.rows.positions import LabelMarker
from mep_cli.rows.vectors import Embedded, Vectors, read_vectors
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Progress
from mep_cli.shards.running import read_all

_NAMED_ROWS = 10


class Coder(NamedTuple):
    """For one file. It gives a batch's labels or mask as numbers, with -1 for none."""

    code: Callable[[values.Lists], values.Lists]
    check_end: Callable[[], None] = lambda: None


Coding = Callable[[Plan, Doubts | None], Coder]


def check_mask(mask: values.Lists, classes: int, name: str) -> None:
    if (at := mask.first_unlike(classes)) is not None:
        raise MepError(
            f"{name}: row {mask.first_row + at} has {mask.lengths[at]} values, but there are "
            f"{classes:,} classes. Give each row 0 or 1 for each class."
        )


def looking_up(plan: Plan, doubts: Doubts | None, classes: int) -> Coder:
    """Where the classes are known beforehand."""

    def of_mask(mask: values.Lists) -> values.Lists:
        check_mask(mask, classes, plan.columns["mask"].name)
        return replace(
            mask, values=np.where(mask.values, np.arange(len(mask.values)) % classes, -1)
        )

    def of_labels(given: values.Lists) -> values.Lists:
        return labels.positions(given, values.Lists(np.empty(0), np.full(len(given), classes)))

    if not plan.marking.labels:
        return Coder(of_mask)
    labels = LabelMarker(plan.marking.labels, doubts)
    return Coder(of_labels, labels.check_end)


class Gathered:
    """The rows that have a label, and then any that need none."""

    def __init__(self, are_tags: bool = False, table: WaitingTable | None = None) -> None:
        """If the labels `are_tags`, a row may have none. Any `table` gets a line for every row."""
        self.vectors, self.skipped, self._are_tags, self._table = Vectors(), 0, are_tags, table
        self.columns: tuple[str, ...] = ()  # The names of the dimensions, if they have any.
        self.labels_name = ""
        self.files: list[File] = []  # Those whose hints are still to be checked. They are closed.
        self._labels = [np.empty((2, 0), np.int64)]  # Rows, and codes.
        self._weights, self._keys = [np.empty(0)], list[np.ndarray]()

    def read(self, sources: Sources, coding: Coding | None, progress: Progress) -> list[Note]:
        notes: list[Note] = []
        work = partial(self._read_file, coding)
        return read_all(sources, work, notes.extend, progress, needs_all=True)[1] + notes

    def _read_file(self, coding: Coding | None, sources: Sources, progress: Progress) -> list[Note]:
        with open_plan(replace(sources, dimensions=self.columns)) as plan:
            doubts, first = plan.doubts(), plan.first
            own = (plan.head and plan.head.columns) or (first.keys if names_classes(first) else ())
            self.columns = self.columns or tuple(own)
            if (matrix := plan.classes.matrix) and not len(self.vectors):
                self.vectors = Vectors(matrix.vectors.shape[1], f"each class of {matrix.name}")
            for use in plan.columns.keys() & {"labels", "mask"}:
                self.labels_name = self.labels_name or plan.columns[use].name
            coder = coding(plan, doubts) if coding else None
            reading = self._table.start(plan) if self._table else Reading()
            for batch in read_vectors(plan.inputs, plan.folded(reading)):
                given = batch.vectors
                rows = self._label(batch, coder) if coder else np.arange(len(given))
                if self._table:
                    self._table.add(Batch(batch.aligned, given, ()), rows, len(self.vectors))
                self.vectors.add(given, first.name, rows)
                self.skipped += len(given) - len(rows)
                progress(given.first_row + len(given), plan.shapes.rows)
        if doubts:
            doubts.check_end()
        if coder:
            coder.check_end()
        self.files += plan.files if sources.job.shares_hints else []
        return plan.notes

    def _label(self, batch: Embedded, coder: Coder) -> np.ndarray:
        """Returns the rows that count. The labels of a row with no weight make no class."""
        marks, counts = batch.marks, batch.weights > 0
        assert marks
        if not counts.all():
            missing = ~counts.repeat(marks.lengths)
            marks = replace(
                marks, missing=missing if marks.missing is None else missing | marks.missing
            )
        owners = (codes := coder.code(marks)).owners()
        is_label = (codes.values >= 0) & counts[owners]
        rows = np.flatnonzero(counts) if self._are_tags else np.unique(owners[is_label])
        places = len(self.vectors) + np.searchsorted(rows, owners[is_label])
        self._labels.append(np.stack([places, codes.values[is_label]]))
        self._weights.append(batch.weights[rows])
        self._keys += [] if batch.keys is None else [batch.keys[rows]]
        return rows

    @property
    def weights(self) -> np.ndarray:
        return np.concatenate(self._weights)

    @property
    def keys(self) -> np.ndarray | None:
        """As numbers from 0, whatever the order of the rows."""
        return np.unique(np.concatenate(self._keys), return_inverse=True)[1] if self._keys else None

    def labels(self, positions: np.ndarray) -> ClassLists:
        """Each once in its row. `positions` has the class of each code, or -1."""
        rows, codes = np.concatenate(self._labels, axis=1)
        size, ids = positions.max() + 1, positions[codes]
        rows, ids = np.divmod(np.unique((rows * size + ids)[ids >= 0]), size)
        return ClassLists.of(np.bincount(rows, minlength=len(self.weights)), ids)

    def origins(self, rows: Iterable[int]) -> list[Report]:
        return [dict(zip(("input", "row"), self.vectors.origin_of(r), strict=True)) for r in rows]


def output_path(path: str | None, beside: Location, tag: str, *inputs: Sources) -> str:
    if not path and (path == "" or not paths.is_file(beside.path)):
        raise MepError("name the head with -o, as in -o head.safetensors.")
    path = path or f"{split_suffixes(beside.path)[0]}.{tag}.safetensors"
    has_suffix = by_suffix(path) or by_suffix(path.rpartition(":")[0])
    if paths.is_folder(path) or (has_suffix and not path.lower().endswith(".safetensors")):
        raise MepError(f"{path}: a head is one safetensors file. Give -o a name that ends so.")
    for sources in inputs:
        check_apart(path, sources)
    return path


def head_output(path: str, plan: Plan) -> Report:
    return {"output": {"path": path, "is_folder": False, "format": "safetensors", "columns": []}}


def tools_for(run: RunOptions, progress: Progress) -> tuple[Tools, Report, list[Note]]:
    """With what the report says of them."""
    kernel, device = run.kernel, products_on(run.device)
    notes = []
    if kernel == "auto" and (why := loader.why_missing()):
        kernel, notes = "portable", [Note(f"The portable kernel ran, which is slower: {why}.")]
    path = None if kernel == "portable" else loader.require().vector_path()
    said = {"kernel": "native" if path else "portable", "vector_path": path, "device": device.name}
    return Tools(device, bool(path), progress), said, notes


def named_rows(origins: list[Report]) -> str:
    by_input = defaultdict(list)
    for origin in origins[:_NAMED_ROWS]:
        by_input[origin["input"]].append(str(origin["row"]))
    named = "; ".join(
        f"row{'s' * (len(rows) > 1)} {', '.join(rows)} of {name}" for name, rows in by_input.items()
    )
    return named + f" and {len(origins) - _NAMED_ROWS:,} more" * (len(origins) > _NAMED_ROWS)
