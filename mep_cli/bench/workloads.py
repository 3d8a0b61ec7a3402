"""What each option of `mep bench` times. A workload is a section, a name and a race."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from mep_cli.bench import commands, heads, projections, training
from mep_cli.bench.data import Shape
from mep_cli.bench.timing import Setup, Timed
from mep_cli.files.scratch import scratch_folder
from mep_cli.rules.dtypes import dtype_named
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes

ENTRIES = 4_000_000
WIDE = [(1000, 1), (50257, 1), (50257, 20)]  # Classes and positives.
OTHERS = [(10, 1), (100, 5), (1000, 500)]
LOGITS = [(4096, 10), (4096, 100), (4096, 1000), (128, 50257)]  # Rows and classes.
DEVIATIONS = {"normal": 1.0, "nearly equal": 0.02}  # In a new model, many more scores move.
HEADS = [(1024, 50257, 768), (256, 1_000_000, 64)]  # Rows, classes and width.
LARGE_HEAD = (16_384, 50257, 768)
SEARCHES = [(20_000, 50_000, 384), (20_000, 50_000, 768), (1000, 5_000_000, 128)]
CLUSTERS = [(10_000, 77, 384), (24_000, 1500, 384)]
LARGE_FIT = (300_000, 8000, 128)
SHARDS = 200
# The format, the layout, the classes, and the rows for each of --megabytes.
TABLES = {
    "Parquet of lists of 1,000": ("parquet", "lists", 1000, 100),
    "Parquet of 20,000 columns": ("parquet", "columns", 20_000, 2),
    "Arrow stream of one-row batches": ("stream", "lists", 10, 100),
    "CSV of 10 classes": ("csv", "columns", 10, 1000),
    "CSV with a quoted cell": ("csv", "columns and text", 10, 1000),
    "JSON Lines of lists of 10": ("ndjson", "lists", 10, 1000),
    "JSON Lines of 10 keys": ("ndjson", "columns", 10, 1000),
}
BINARY = (".npy", ".npz", ".safetensors", ".parquet", ".feather", ".arrows")
TEXT = (".csv", ".jsonl", ".csv.gz")  # Five times as large as the same rows in binary, and slower.
OPTIONS = {
    "--ids, 32 entries, .npz": commands.with_ids,
    "--top 8 of 64, .npy": commands.with_top,
    "--bounds, rows of 100, .npy": commands.with_bounds,
    "--by integers, rows of 100, Parquet": partial(commands.with_by, "int64"),
    "--by strings, rows of 100, Parquet": partial(commands.with_by, "string"),
}
_KEY = "as (classes, positives). NumPy does L1."


class Workload:
    def __init__(self, section: str, work: object, race: Callable[..., Iterable[Timed]], *of: Any):
        self.section, self.work, self._race, self._arguments = section, work, race, of

    def run(self, setup: Setup) -> list[Timed]:
        """In an empty folder. A race may add to the name, by the `work` of its results."""
        with scratch_folder("mep-bench-") as folder, chdir(folder):
            return [
                replace(result, section=self.section, work=f"{self.work}{result.work}")
                for result in self._race(setup, *self._arguments)
            ]


def _shape(rows: int | None, classes: int, positives: int, dtype: str | None = None) -> Shape:
    check_classes(classes, "--classes")
    if positives >= classes:
        raise MepError("a row needs a negative. Make --positives less than --classes.")
    rows = rows or max(1, ENTRIES // classes)
    return Shape(rows, classes, positives, dtype_named(dtype or "float32"))


def single(
    setup: Setup, rows: int | None, classes: int, positives: int, dtype: str | None
) -> Iterator[Workload]:
    shape = _shape(rows, classes, positives, dtype)
    rows = shape.rows * setup.copies_of(shape.rows * classes)
    section = f"{rows:,} rows of normal {shape.dtype} scores, {_KEY}"
    yield Workload(section, shape, projections.against_peers, shape, True)


def suite(setup: Setup) -> Iterator[Workload]:
    shapes = [_shape(None, *size) for size in WIDE + OTHERS]
    section = f"{ENTRIES * setup.copies_of(ENTRIES) // 10**6}M normal float32 scores, {_KEY}"
    for shape in shapes:
        yield Workload(section, shape, projections.against_peers, shape, False)
    for shape in shapes[: len(WIDE)]:
        yield Workload("Label ids and other dtypes", shape, projections.other_forms, shape)
    for shape in shapes:
        yield Workload("Hard scores", shape, projections.hard_scores, shape)
    yield Workload("Ten times the rows", shapes[0], projections.growth, shapes[0])


def own(path: str, mask: str | None, labels: str | None) -> Iterator[Workload]:
    given = projections.read_own(path, mask, labels, ENTRIES)
    yield Workload("Your scores", path, projections.own_scores, given)


def losses(
    setup: Setup, rows: int | None, classes: int | None, dtype: str | None
) -> Iterator[Workload]:
    filling = [(setup.least_entries // 2**16, 50257)] if setup.least_entries else []
    sizes = [(rows or 128, classes or 50257)] if rows or classes else LOGITS + filling
    for size, framework, kind in product(sizes, training.FRAMEWORKS, DEVIATIONS):
        shape, work = _shape(*size, 1, dtype), f"{framework}, {kind}"
        section = f"Loss and gradient, {size[0]:,} x {size[1]:,} {shape.dtype} logits, label ids"
        yield Workload(section, work, training.on_logits, shape, framework, DEVIATIONS[kind])


def files(megabytes: int) -> Iterator[Workload]:
    section = "Whole commands on float32 .npy, with a mask of one positive a row"
    for classes in (1000, 10):
        shape = Shape(megabytes * 250_000 // classes, classes)
        yield Workload(section, f"{megabytes:,} MB, {classes:,} classes", commands.large, shape)
    yield Workload(section, "8 rows", commands.start_up, Shape(8, 1000))
    rows = max(1, megabytes // 10)
    work = f"{SHARDS} shards of {rows * 4:,} kB"
    yield Workload(section, work, commands.shards, Shape(SHARDS * rows, 1000), SHARDS)
    section = "project on tables, against reading, writing and syncing them; both less start-up"
    for work, (kind, layout, classes, rows) in TABLES.items():
        yield Workload(
            section, work, commands.table, kind, layout, Shape(megabytes * rows, classes)
        )
    section = "Peak memory of project, on float32 rows of 1,000 classes"
    for suffix in BINARY + TEXT:
        shape = Shape(megabytes * (25 if suffix in TEXT else 250), 1000)
        yield Workload(section, suffix, commands.peaks, suffix, shape)


def options() -> Iterator[Workload]:
    section = "Options against the plain command on the same 4M float32 scores, less start-up"
    for work, save in OPTIONS.items():
        yield Workload(section, work, commands.option, save, ENTRIES)


def embeddings(setup: Setup) -> Iterator[Workload]:
    section = "project --sparse 32 and others with --dot, against the bare product; less start-up"
    for shape in SEARCHES:
        yield Workload(section, "{0:,} x {2} by {1:,}".format(*shape), commands.searches, *shape)
    # An accelerator trains in half precision, and on larger batches.
    dtype, shapes = (
        ("bfloat16", [*HEADS, LARGE_HEAD]) if setup.least_entries else ("float32", HEADS)
    )
    section = f"linear_loss and both gradients, of {dtype} unit vectors, as (rows, classes, width)"
    for shape, framework in product(shapes, training.FRAMEWORKS):
        work = f"{framework} {shape}"
        yield Workload(section, work, training.on_a_head, shape, dtype, framework)


def fits(paths: list[str]) -> Iterator[Workload]:
    heads.check_rival()
    section = "MEPClassifier.fit and repair of 50 rows, against logistic regression at its best C"
    for path in paths:
        data = heads.read_split(path)
        yield Workload(section, path, heads.against_logistic, data)
    for shape in () if paths else CLUSTERS:
        work = "{:,} rows, {:,} classes, width {}".format(*shape)
        yield Workload(section, work, heads.against_logistic, heads.clusters(*shape))
    if not paths:
        section = "The whole command fit --penalty 1, against one product of that size"
        work = "{:,} rows, {:,} classes, width {}".format(*LARGE_FIT)
        yield Workload(section, work, heads.against_the_product, *LARGE_FIT)
