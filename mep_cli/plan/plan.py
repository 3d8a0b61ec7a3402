"""All that opening a job's files has decided, and the way from there to its batches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace

import pyarrow as pa

from mep_cli.files.columns import Columns
from mep_cli.files.file import BATCH_BYTES, File
from mep_cli.files.heads import HeadNotes
from mep_cli.files.paths import Watch
from mep_cli.plan.classes import Classes
from mep_cli.plan.feeds import feeds_of
from mep_cli.plan.marking import Marking, ScoreColumns
from mep_cli.plan.shapes import Shapes, ShapeWatcher
from mep_cli.plan.shared import Shared, compare_now, compared, inputs_of
from mep_cli.products import shortlist
from mep_cli.products.place import Products
from mep_cli.rows.batches import Batches, list_lengths
from mep_cli.rows.chunk import Cut
from mep_cli.rows.doubts import Doubts, Questions
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.read import Aligned, read
from mep_cli.rules.frozen import frozen
from mep_cli.rules.notes import Note
from mep_cli.views.view import Chain


@frozen
class Reading:
    """What a command wants of each batch, beside its rows."""

    carried: Sequence[int] = ()  # The places of some columns of the first input's file.
    beside: Mapping[str, Columns] = field(default_factory=dict)  # Arrays with a value for each row.
    by_lines: bool = False  # Whether an array's lines must stay whole, as they do for a table.
    keeps_entries: bool = False  # Whether a result is held for each entry of a batch.
    chunk_rows: int | None = None


@frozen
class Plan:
    columns: Mapping[str, Columns]  # Of the inputs that have something for each row, by their uses.
    inputs: Inputs  # The same, as the rows' stages know them.
    shapes: Shapes
    views: Chain
    named: ScoreColumns
    marking: Marking
    classes: Classes
    head: HeadNotes | None
    scale: float | None
    questions: Questions | None  # None if the labels of a whole dataset have settled them.
    shared: Sequence[Shared]
    shard: str | None
    constants: Mapping[str, pa.Scalar]
    is_whole: bool  # Whether there are no other rows than these.
    paths: Sequence[str]  # Of all the files that are read.
    watch: Watch
    notes_of_qrels: Sequence[Note]

    @property
    def first(self) -> Columns:
        return self.columns["first"]

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(columns.file for columns in self.columns.values()))

    @property
    def _streamed(self) -> dict[str, Columns]:
        """All but the masks that are one row for all."""
        return {use: each for use, each in self.columns.items() if use not in self.shapes.common}

    @property
    def notes(self) -> list[Note]:
        """Text has more to say once it has been read."""
        notes = (note for file in (*self.files, *self.classes.files) for note in file.notes)
        return [*notes, *self.notes_of_qrels]

    def _axes(self, reading: Reading) -> Mapping[str, int]:
        """Arrays are read by their rows where that can be, since `array[i]` may be huge."""
        axes, rank = self.shapes.axes, len(self.shapes.scores)
        may_cut = self.views.cuts == "rows" and not reading.by_lines
        if rank > 2 and may_cut and all(each.is_array for each in self._streamed.values()):
            axes = {**axes, **dict.fromkeys(self._streamed, rank - 1)}
        return {**axes, **dict.fromkeys(reading.beside, axes["first"])}

    def _lines_at_a_time(self, reading: Reading, has_shortlists: bool) -> int | None:
        """None leaves it to the files. Arrays get one number, so that their batches line up."""
        shape = replace(self.shapes, axes=self._axes(reading)).by_lines("first")
        matrix, rows, inner = self.classes.matrix, reading.chunk_rows, shape[1:-1]
        if matrix and not rows:
            if None in inner:  # Lines of any length go by their bytes, or one by one.
                is_large = reading.keeps_entries or self.inputs.by_entry - self.shapes.common
                return 1 if is_large else None
            # A tile, so that the next one's product is taken while this one is solved.
            fitting = BATCH_BYTES // (matrix.vectors.nbytes // len(matrix.vectors))
            rows = shortlist.ROWS if has_shortlists else min(matrix.tile_rows, max(1, fitting))
        if not rows and self.first.is_array:  # A row's results take room too, however narrow it is.
            rows = max(1, BATCH_BYTES // max(32, 4 * (shape[-1] or 0)))
        return rows and max(1, rows // math.prod(size or 1 for size in inner))

    def _read(self, reading: Reading, lines: int | None) -> Iterator[Aligned]:
        # Arrays can be read apart, and their lines may not be those of the scores.
        in_step = []
        for each in self.shared:
            if each.ours.is_array and each.theirs.is_array:
                compare_now([each])
            else:
                in_step.append(each)
        inputs = {**self._streamed, **reading.beside, **inputs_of(in_step)}
        feeds = feeds_of(inputs, self._axes(reading))
        for batch in compared(read(feeds, lines, reading.carried), in_step):
            self.watch.check()
            yield batch
        self.watch.check()

    def folded(self, reading: Reading, has_shortlists: bool = False) -> Iterator[Aligned]:
        """Once. Each batch has plain rows."""
        return self.views.fold(self._read(reading, self._lines_at_a_time(reading, has_shortlists)))

    def check_start(self) -> None:
        """Refuses what is open, and what no row can settle."""
        if self.questions:
            self.questions.check_start()

    def doubts(self) -> Doubts | None:
        """For one reading of the rows."""
        self.check_start()
        return Doubts(self.questions) if self.questions else None

    def batches(
        self,
        cut: Cut | None = None,
        reading: Reading | None = None,
        products: Products | None = None,
        doubts: Doubts | None = None,
    ) -> Batches:
        """Once. Any `doubts` are those of a whole dataset, which the caller checks."""
        cut = replace(cut or Cut(dtype=self.inputs.dtype), top=self.marking.top)
        reading, products = reading or Reading(), products or Products()
        own = None if doubts else self.doubts()
        return Batches(
            self.inputs,
            self.folded(reading, bool(list_lengths(self.inputs, cut, products))),
            cut,
            self.marking.start(doubts or own),
            ShapeWatcher(self.inputs, self.shapes, self.is_whole, own),
            self.views.fold_chunk,
            products,
        )

    def read_labels(self, doubts: Doubts) -> None:
        """For as long as they have something to settle. It uses up the batches."""
        for _ in self.batches(doubts=doubts) if doubts.need_labels else ():
            if not doubts.need_labels:
                break
