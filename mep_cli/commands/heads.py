"""`fit` and `repair`, which each gather their rows and write a head."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mep_cli.commands.reports import Report, check_apart, dry_run_report, gather_notes
from mep_cli.engine.choice import products_on
from mep_cli.files import paths
from mep_cli.files.arrays.safetensors import whole_file
from mep_cli.files.columns import Columns
from mep_cli.files.file import File
from mep_cli.files.formats import by_suffix, split_suffixes
from mep_cli.files.heads import HeadNotes
from mep_cli.files.output import open_output
from mep_cli.heads import fit as fitting
from mep_cli.heads import repair as repairing
from mep_cli.heads.ascent import Tools
from mep_cli.heads.state import ClassLists
from mep_cli.job.job import Job
from mep_cli.job.options import FitOptions, RepairOptions, RunOptions
from mep_cli.job.parse import parse_source
from mep_cli.kernels.native import loader
from mep_cli.plan.opening import check_hints_apply
from mep_cli.plan.order import names_classes
from mep_cli.plan.plan import Plan, Reading
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Location, Sources
from mep_cli.rows import values
from mep_cli.rows.doubts import Doubts
from mep_cli.rows.labels import FoundClasses, LabelReader
from mep_cli.rows.positions import LabelMarker
from mep_cli.rows.vectors import Vectors, read_vectors
from mep_cli.rules.dtypes import is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note, warning
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.pairing import locate
from mep_cli.shards.running import read_all
from mep_cli.shards.splits import check_one_split

_NAMED_ROWS = 10


class _Coder(NamedTuple):
    """For one file. It gives a batch's labels or mask as numbers, with -1 for none."""

    code: Callable[[values.Lists], values.Lists]
    check_end: Callable[[], None] = lambda: None


_Coding = Callable[[Plan, Doubts | None], _Coder]


def _check_mask(mask: values.Lists, classes: int, name: str) -> None:
    if (at := mask.first_unlike(classes)) is not None:
        raise MepError(
            f"{name}: row {mask.first_row + at} has {mask.lengths[at]} values, but there are "
            f"{classes:,} classes. Give each row 0 or 1 for each class."
        )


class _Rows:
    """Those that have a label, and then any that need none."""

    def __init__(self) -> None:
        self.vectors, self.skipped = Vectors(), 0
        self.columns: tuple[str, ...] = ()  # The names of the dimensions, if they have any.
        self.labels_name = ""
        self.files: list[File] = []  # Those whose hints are still to be checked. They are closed.
        self._labels = [np.empty((2, 0), np.int64)]  # Rows, and codes.

    def read(self, sources: Sources, coding: _Coding | None, progress: Progress) -> list[Note]:
        notes: list[Note] = []
        work = partial(self._read_file, coding)
        return read_all(sources, work, notes.extend, progress, needs_all=True)[1] + notes

    def _read_file(
        self, coding: _Coding | None, sources: Sources, progress: Progress
    ) -> list[Note]:
        with open_plan(replace(sources, dimensions=self.columns)) as plan:
            doubts, first = plan.doubts(), plan.first
            own = (plan.head and plan.head.columns) or (first.keys if names_classes(first) else ())
            self.columns = self.columns or tuple(own)
            if (matrix := plan.classes.matrix) and not len(self.vectors):
                self.vectors = Vectors(matrix.vectors.shape[1], f"each class of {matrix.name}")
            for use in plan.columns.keys() & {"labels", "mask"}:
                self.labels_name = self.labels_name or plan.columns[use].name
            coder = coding(plan, doubts) if coding else None
            for given, marks in read_vectors(plan.inputs, plan.folded(Reading())):
                rows = self._label(coder.code(marks)) if coder and marks else np.arange(len(given))
                self.vectors.add(given, first.name, rows)
                self.skipped += len(given) - len(rows)
                progress(given.first_row + len(given), plan.shapes.rows)
        if doubts:
            doubts.check_end()
        if coder:
            coder.check_end()
        self.files += plan.files if sources.job.shares_hints else []
        return plan.notes

    def _label(self, codes: values.Lists) -> np.ndarray:
        """Returns the rows that have any."""
        is_label = codes.values >= 0
        rows, owners = np.unique(codes.owners()[is_label], return_inverse=True)
        self._labels.append(np.stack([len(self.vectors) + owners, codes.values[is_label]]))
        return rows

    def labels(self, positions: np.ndarray) -> ClassLists:
        """Each once in its row. `positions` has the class of each code, or -1."""
        rows, codes = np.concatenate(self._labels, axis=1)
        count, size, ids = rows.max() + 1, positions.max() + 1, positions[codes]
        rows, ids = np.divmod(np.unique((rows * size + ids)[ids >= 0]), size)
        return ClassLists.of(np.bincount(rows, minlength=count), ids)

    def origins(self, rows: Iterable[int]) -> list[Report]:
        return [dict(zip(("input", "row"), self.vectors.origin_of(r), strict=True)) for r in rows]


def _output_path(path: str | None, beside: Location, tag: str, *inputs: Sources) -> str:
    if not path and (path == "" or not paths.is_file(beside.path)):
        raise MepError("name the head with -o, as in -o head.safetensors.")
    path = path or f"{split_suffixes(beside.path)[0]}.{tag}.safetensors"
    has_suffix = by_suffix(path) or by_suffix(path.rpartition(":")[0])
    if paths.is_folder(path) or (has_suffix and not path.lower().endswith(".safetensors")):
        raise MepError(f"{path}: a head is one safetensors file. Give -o a name that ends so.")
    for sources in inputs:
        check_apart(path, sources)
    return path


def _head_output(path: str, plan: Plan) -> Report:
    return {"output": {"path": path, "is_folder": False, "format": "safetensors", "columns": []}}


def _tools(run: RunOptions, progress: Progress) -> tuple[Tools, Report, list[Note]]:
    """With what the report says of them."""
    kernel, device = run.kernel, products_on(run.device)
    notes = []
    if kernel == "auto" and (why := loader.why_missing()):
        kernel, notes = "portable", [Note(f"The portable kernel ran, which is slower: {why}.")]
    path = None if kernel == "portable" else loader.require().vector_path()
    said = {"kernel": "native" if path else "portable", "vector_path": path, "device": device.name}
    return Tools(device, bool(path), progress), said, notes


def _named(origins: list[Report]) -> str:
    by_input = defaultdict(list)
    for origin in origins[:_NAMED_ROWS]:
        by_input[origin["input"]].append(str(origin["row"]))
    named = "; ".join(
        f"row{'s' * (len(rows) > 1)} {', '.join(rows)} of {name}" for name, rows in by_input.items()
    )
    return named + f" and {len(origins) - _NAMED_ROWS:,} more" * (len(origins) > _NAMED_ROWS)


def _balancing(labels: ClassLists, classes: int) -> np.ndarray:
    """A weight for each class. Their mean over the labels is 1."""
    sizes = np.bincount(labels.ids, minlength=classes)
    return sizes[sizes > 0].mean() / np.maximum(sizes, 1)


def _finding(found: FoundClasses) -> _Coding:
    width = 0  # That of the first row of a mask.

    def of_mask(mask: values.Lists, columns: Columns) -> values.Lists:
        nonlocal width
        width = width or int(next(filter(None, mask.lengths), 0))
        _check_mask(mask, width, columns.name)
        return found.of_mask(mask, columns.keys if names_classes(columns) else ())

    def coding(plan: Plan, doubts: Doubts | None) -> _Coder:
        if not (meaning := plan.marking.labels):
            return _Coder(partial(of_mask, columns=plan.columns["mask"]))
        reader = LabelReader(meaning.rules)
        return _Coder(partial(found.of_labels, reader=reader), reader.check_end)

    return coding


def _warnings(found: fitting.Fit, rows: _Rows, penalty: float | None) -> Iterator[str]:
    if not found.converged:
        yield found.why_unfinished
    if far := _named(rows.origins(found.outliers.tolist())):
        yield f"far from all the other rows, and perhaps damaged: {far}."
    if found.commonest_share and (found.held_out_accuracy or 0) <= found.commonest_share:
        yield (
            "on the held-out rows, the head is no better than always giving the commonest class. "
            "Check that the labels are not in another order than the embeddings."
        )
    if not found.rows_held_out:
        guessed = "the temperature is" if penalty else "the penalty and the temperature are"
        yield f"no class has two rows, so none was held out: {guessed} a guess."


def fit(
    job: Job,
    options: FitOptions,
    output: str | None,
    run: RunOptions,
    all_splits: bool = False,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started, margin, penalty = time.perf_counter(), options.margin, options.penalty
    fitting.check_options(penalty=penalty, margin=margin, tolerance=options.tolerance)
    sources = locate(job)
    path = _output_path(output, sources.first, "head", sources)
    check_one_split(sources.first, all_splits)
    if dry_run:
        return dry_run_report(sources, partial(_head_output, path))
    tools, ran_on, notes = _tools(run, progress)
    names, rows = FoundClasses(job.labels_are), _Rows()
    with open_output(path) as file:
        notes += rows.read(sources, _finding(names), progress)
        classes, positions = names.sorted(rows.labels_name)
        if not len(rows.vectors):
            raise MepError(f"{rows.labels_name}: no row has a class. Check the mask.")
        labels = rows.labels(positions)
        head = HeadNotes(
            classes, list(rows.columns) or None, margin, class_label=names.are_numbered
        )
        head.metadata()  # It may be too long.
        found = fitting.fit(
            rows.vectors.whole(),
            labels,
            np.ones(len(rows.vectors)),
            _balancing(labels, len(classes)) if options.balanced else np.ones(len(classes)),
            penalty=penalty,
            margin=margin,
            tolerance=options.tolerance,
            seed=options.seed,
            tools=tools,
        )
        head = replace(head, penalty=found.penalty, temperature=found.temperature)
        for part in whole_file({"weight": found.weight, "bias": found.bias}, head.metadata()):
            file.write(part)
    notes += map(warning, _warnings(found, rows, penalty))
    return {
        "input": job.first.typed,
        "output": path,
        "rows": len(rows.vectors) + rows.skipped,
        "rows_skipped": rows.skipped + int((labels.sizes == 0).sum()),
        "rows_held_out": found.rows_held_out,
        "classes": len(classes),
        "width": rows.vectors.width,
        "margin": margin,
        "penalty": found.penalty,
        "scaling": found.scaling,
        "temperature": found.temperature,
        "held_out_accuracy": found.held_out_accuracy,
        "objective": found.objective,
        "duality_gap": found.duality_gap,
        "converged": found.converged,
        "share_meeting_margin": found.share_meeting_margin,
        "confused": [
            {"label": classes[label], "taken_for": classes[rival], "rows": round(count)}
            for label, rival, count in found.confused
        ],
        **ran_on,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(notes, 0, 0, 0),
    }


def _stored_head(plan: Plan) -> tuple[repairing.Head, HeadNotes]:
    matrix, dtypes, ids = plan.classes.matrix, plan.classes.stored_dtypes, plan.classes.ids
    assert matrix
    if not all(map(is_float, dtypes.values())):
        raise MepError(f"{matrix.name}: is quantised, or holds integers. Give the head as floats.")
    notes = replace(plan.head or HeadNotes(), scale=plan.scale)
    bias = None if matrix.bias is None else matrix.bias.astype(dtypes["bias"])
    notes = replace(notes, classes=ids.at(slice(None)).tolist()) if ids else notes
    return repairing.Head(matrix.whole().astype(dtypes["dot"]), bias), notes


def _looking_up(plan: Plan, doubts: Doubts | None, classes: int) -> _Coder:
    def of_mask(mask: values.Lists) -> values.Lists:
        _check_mask(mask, classes, plan.columns["mask"].name)
        return replace(
            mask, values=np.where(mask.values, np.arange(len(mask.values)) % classes, -1)
        )

    def of_labels(given: values.Lists) -> values.Lists:
        return labels.positions(given, values.Lists(np.empty(0), np.full(len(given), classes)))

    if not plan.marking.labels:
        return _Coder(of_mask)
    labels = LabelMarker(plan.marking.labels, doubts)
    return _Coder(of_labels, labels.check_end)


def _contradiction(origins: list[Report]) -> MepError:
    named = _named(origins)
    if len(origins) == 1:
        return MepError(f"no head of this shape gives {named} the margin. Leave that row out.")
    return MepError(
        f"these rows contradict each other in float32, so that no head serves them all: {named}. "
        "Mend their labels, or leave some of them out."
    )


def _kept(job: Job, keep: str) -> Sources:
    first = parse_source(keep, job.first)
    return locate(
        Job(command="repair", first=first, positives=None, hints=job.hints, shares_hints=True)
    )


def repair(
    job: Job,
    options: RepairOptions,
    output: str | None,
    run: RunOptions,
    all_splits: bool = False,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started, margin = time.perf_counter(), options.margin
    fitting.check_options(margin=margin)
    if options.keep is None:
        refuse("is for the rows of --keep. Add that, or leave it out.", give_way=options.give_way)
    kept = [] if options.keep is None else [_kept(job, options.keep)]
    sources = locate(replace(job, shares_hints=bool(kept)))
    kept = [replace(each, head=sources.head) for each in kept]  # It may name their columns.
    path = _output_path(output, sources["dot"], "mended", sources, *kept)
    check_one_split(sources.first, all_splits)
    if dry_run:
        report = dry_run_report(sources, partial(_head_output, path))
        report["inputs"] += [dry_run_report(each)["inputs"][0] | {"use": "keep"} for each in kept]
        return report
    tools, ran_on, notes = _tools(run, progress)
    rows, heads = _Rows(), list[tuple[repairing.Head, HeadNotes]]()

    def coding(plan: Plan, doubts: Doubts | None) -> _Coder:
        if not heads:
            heads.append(_stored_head(plan))
        return _looking_up(plan, doubts, len(heads[0][0].weight))

    with open_output(path) as file:
        notes += rows.read(sources, coding, progress)
        if not (mended := len(rows.vectors)):
            raise MepError(f"{job.first.typed}: no row has a label, so there is nothing to mend.")
        (old, head), *_ = heads
        for each in kept:
            notes += rows.read(each, None, progress)
            check_hints_apply(job.hints, rows.files)
        labels = rows.labels(np.arange(len(old.weight)))
        try:
            whole, cosine = rows.vectors.whole(), options.give_way
            found = repairing.repair(old, whole, labels, margin / (head.scale or 1), tools, cosine)
        except repairing.Contradiction as error:
            raise _contradiction(rows.origins(error.rows.tolist())) from None
        arrays = {key: array for key, array in found.head._asdict().items() if array is not None}
        for part in whole_file(arrays, head.metadata()):
            file.write(part)
    kept_rows = len(rows.vectors) - mended - len(found.gave_way)
    if found.rows_short and not kept_rows:
        fix = "Give rows whose answers must stay to --keep."
        notes.append(warning(f"no rows were kept, so any other answer may have changed. {fix}"))
    return {
        "input": job.first.typed,
        "output": path,
        "rows": mended + rows.skipped,
        "rows_skipped": rows.skipped,
        "rows_mended": found.rows_short,
        "rows_kept": kept_rows,
        "rows_gave_way": len(found.gave_way),
        "gave_way": [
            origin | {"changed": bool(changed)}
            for origin, changed in zip(
                rows.origins((mended + found.gave_way).tolist()),
                np.isin(found.gave_way, found.changed),
                strict=True,
            )
        ],
        "margin": margin,
        "distance": found.distance,
        "classes_moved": found.classes_moved,
        "dtype": old.weight.dtype.name,
        **ran_on,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(notes, 0, 0, 0),
    }
