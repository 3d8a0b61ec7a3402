"""`fit` and `repair`, which each gather their rows and write a head."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mep_cli.commands.reports import (
    Report,
    check_apart,
    gather_notes,
    read_whole,
    refuse,
    sources_of,
)
from mep_cli.files import paths
from mep_cli.files.columns import Columns
from mep_cli.files.file import File
from mep_cli.files.formats import by_suffix, split_suffixes
from mep_cli.files.heads import HeadNotes
from mep_cli.files.output import open_output
from mep_cli.files.safetensors import whole_file
from mep_cli.heads import fit as fitting
from mep_cli.heads import repair as repairing
from mep_cli.heads.ascent import Tools
from mep_cli.heads.state import ClassLists
from mep_cli.kernels.native import loader
from mep_cli.rows import values
from mep_cli.rows.engine import products_on
from mep_cli.rows.evidence import Doubts
from mep_cli.rows.inputs import Inputs, open_inputs
from mep_cli.rows.labels import FoundClasses, LabelReader
from mep_cli.rows.marks import Labels
from mep_cli.rows.opening import check_hints_apply
from mep_cli.rows.pairs import names_classes
from mep_cli.rows.sources import Source, Sources, parse_source
from mep_cli.rows.stages import Progress, no_progress
from mep_cli.rows.vectors import Vectors, read_vectors
from mep_cli.rules.dtypes import is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note, warning
from mep_cli.shards.splits import check_one_split

_NAMED_ROWS = 10


class _Coder(NamedTuple):
    """For one file. It gives a batch's labels or mask as numbers, with -1 for none."""

    code: Callable[[values.Lists], values.Lists]
    check_end: Callable[[], None] = lambda: None


_Coding = Callable[[Inputs, Doubts], _Coder]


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
        def work(sources: Sources, shard: str | None, progress: Progress) -> list[Note]:
            with open_inputs(sources) as inputs:
                doubts, self.columns = Doubts(inputs), self.columns or inputs.dimensions
                coder = coding(inputs, doubts) if coding else None
                for use in inputs.sides.keys() & {"labels", "mask"}:
                    self.labels_name = self.labels_name or inputs.sides[use].name
                inputs.match_dimensions(self.columns)
                for given, marks in read_vectors(inputs, doubts):
                    rows = (
                        self._label(coder.code(marks)) if coder and marks else np.arange(len(given))
                    )
                    self.vectors.add(given, inputs.first.name, rows)
                    self.skipped += len(given) - len(rows)
                    progress(given.first_row + len(given), inputs.rows)
            if coder:
                coder.check_end()
            self.files += inputs.files if sources.shares_hints else []
            return inputs.notes

        return read_whole(sources, work, progress)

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


def _output_path(options: Mapping[str, Any], beside: Source, tag: str, *inputs: Sources) -> str:
    path = options.get("output")
    if not path and (path == "" or not paths.is_file(beside.path)):
        raise MepError("name the head with -o, as in -o head.safetensors.")
    path = path or f"{split_suffixes(beside.path)[0]}.{tag}.safetensors"
    has_suffix = by_suffix(path) or by_suffix(path.rpartition(":")[0])
    if paths.is_folder(path) or (has_suffix and not path.lower().endswith(".safetensors")):
        raise MepError(f"{path}: a head is one safetensors file. Give -o a name that ends so.")
    for sources in inputs:
        check_apart(path, sources)
    return path


def _tools(options: Mapping[str, Any], progress: Progress) -> tuple[Tools, Report, list[Note]]:
    """With what the report says of them."""
    kernel, device = options.get("kernel", "auto"), products_on(options.get("device", "auto"))
    notes = []
    if kernel == "auto" and (why := loader.why_missing()):
        kernel, notes = "portable", [Note(f"The portable kernel ran, which is slower: {why}.")]
    path = None if kernel == "portable" else loader.require().vector_path()
    said = {"kernel": "native" if path else "portable", "vector_path": path, "device": device.name}
    return Tools(device.multiplier, bool(path), progress), said, notes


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
    widths: list[int] = []  # That of the first row of a mask.

    def of_mask(mask: values.Lists, columns: Columns) -> values.Lists:
        widths.extend(mask.lengths[mask.lengths > 0][: not widths].tolist())
        _check_mask(mask, next(iter(widths), 0), columns.name)
        return found.of_mask(mask, columns.keys if names_classes(columns) else ())

    def coding(inputs: Inputs, doubts: Doubts) -> _Coder:
        if mask := inputs.sides.get("mask"):
            return _Coder(partial(of_mask, columns=mask))
        reader = LabelReader(inputs.sides["labels"], inputs.sources)
        return _Coder(partial(found.of_labels, reader=reader), reader.check_end)

    return coding


def _warnings(found: fitting.Fit, rows: _Rows, penalty: float | None) -> Iterator[str]:
    if not found.converged:
        yield found.why_unfinished
    if far := _named(rows.origins(found.outliers.tolist())):
        yield f"far from all the other rows, and perhaps damaged: {far}."
    if (found.held_out_accuracy or 0) <= (found.commonest_share or -1):
        yield (
            "on the held-out rows, the head is no better than always giving the commonest class. "
            "Check that the labels are not in another order than the embeddings."
        )
    if not found.rows_held_out:
        guessed = "the temperature is" if penalty else "the penalty and the temperature are"
        yield f"no class has two rows, so none was held out: {guessed} a guess."


def fit(embeddings: str, progress: Progress = no_progress, **options: Any) -> Report:
    """`options` are those of the command line."""
    started, margin = time.perf_counter(), options.get("margin", 1.0)
    penalty, tolerance = options.get("penalty"), options.get("tolerance", fitting.TOLERANCE)
    fitting.check_options(penalty=penalty, margin=margin, tolerance=tolerance)
    sources = sources_of("fit", embeddings, options)
    path = _output_path(options, sources.first, "head", sources)
    tools, ran_on, notes = _tools(options, progress)
    check_one_split(sources.first, options.get("all_splits", False))
    names, rows = FoundClasses(sources), _Rows()
    with open_output(path) as output:
        notes += rows.read(sources, _finding(names), progress)
        classes, positions = names.sorted(rows.labels_name)
        labels = rows.labels(positions)
        head = HeadNotes(
            classes, list(rows.columns) or None, margin, class_label=names.are_numbered
        )
        head.metadata()  # It may be too long.
        found = fitting.fit(
            rows.vectors.whole(),
            labels,
            np.ones(len(rows.vectors)),
            _balancing(labels, len(classes)) if options.get("balanced") else np.ones(len(classes)),
            penalty=penalty,
            margin=margin,
            tolerance=tolerance,
            seed=options.get("seed", 0),
            tools=tools,
        )
        head = replace(head, penalty=found.penalty, temperature=found.temperature)
        for part in whole_file({"weight": found.weight, "bias": found.bias}, head.metadata()):
            output.write(part)
    notes += map(warning, _warnings(found, rows, penalty))
    return {
        "input": embeddings,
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


def _stored_head(inputs: Inputs) -> tuple[repairing.Head, HeadNotes]:
    matrix, dtypes, ids = inputs.matrix, inputs.of_classes.stored_dtypes, inputs.class_ids
    assert matrix
    if not all(map(is_float, dtypes.values())):
        raise MepError(f"{matrix.name}: is quantised, or holds integers. Give the head as floats.")
    notes = replace(inputs.sources.head or HeadNotes(), scale=inputs.sources.scale)
    bias = None if matrix.bias is None else matrix.bias.astype(dtypes["bias"])
    notes = replace(notes, classes=ids.at(slice(None)).tolist()) if ids else notes
    return repairing.Head(matrix.whole().astype(dtypes["dot"]), bias), notes


def _looking_up(inputs: Inputs, doubts: Doubts, classes: int) -> _Coder:
    def of_mask(mask: values.Lists) -> values.Lists:
        _check_mask(mask, classes, inputs.sides["mask"].name)
        return replace(
            mask, values=np.where(mask.values, np.arange(len(mask.values)) % classes, -1)
        )

    def of_labels(given: values.Lists) -> values.Lists:
        return labels.positions(given, values.Lists(np.empty(0), np.full(len(given), classes)))

    if "mask" in inputs.sides:
        return _Coder(of_mask)
    labels = Labels(inputs, doubts)
    return _Coder(of_labels, labels.check_end)


def _contradiction(origins: list[Report]) -> MepError:
    named = _named(origins)
    if len(origins) == 1:
        return MepError(f"no head of this shape gives {named} the margin. Leave that row out.")
    return MepError(
        f"these rows contradict each other, so that no head serves them all: {named}. "
        "Mend their labels, or leave some of them out."
    )


def repair(embeddings: str, progress: Progress = no_progress, **options: Any) -> Report:
    """`options` are those of the command line."""
    started, margin = time.perf_counter(), options["margin"]
    fitting.check_options(margin=margin)
    sources = sources_of("repair", embeddings, options)
    check_one_split(sources.first, options.get("all_splits", False))
    inputs = [sources]
    if "keep" not in options:
        refuse(options, "give_way", "is for the rows of --keep. Add that, or leave it out.")
    if "keep" in options:
        keep = parse_source(options["keep"], sources.first)
        sources = replace(sources, shares_hints=True)
        same = {key: getattr(sources, key) for key in ("hints", "shares_hints", "spelling")}
        inputs.append(Sources(first=keep, are_vectors=True, **same))
    path = _output_path(options, sources.sides["dot"], "mended", *inputs)
    tools, ran_on, notes = _tools(options, progress)
    rows, heads = _Rows(), list[tuple[repairing.Head, HeadNotes]]()

    def coding(inputs: Inputs, doubts: Doubts) -> _Coder:
        if not heads:
            heads.append(_stored_head(inputs))
            rows.vectors = Vectors(heads[0][0].weight.shape[1], f"each class of {options['dot']}")
        return _looking_up(inputs, doubts, len(heads[0][0].weight))

    with open_output(path) as output:
        notes += rows.read(sources, coding, progress)
        if not (mended := len(rows.vectors)):
            raise MepError(f"{embeddings}: no row has a label, so there is nothing to mend.")
        (old, head), *_ = heads
        rows.columns = tuple(head.columns or rows.columns)
        for kept in inputs[1:]:
            notes += rows.read(kept, None, progress)
            check_hints_apply(sources.hints, rows.files)
        labels = rows.labels(np.arange(len(old.weight)))
        try:
            whole, cosine = rows.vectors.whole(), options.get("give_way")
            found = repairing.repair(old, whole, labels, margin / (head.scale or 1), tools, cosine)
        except repairing.Contradiction as error:
            raise _contradiction(rows.origins(error.rows.tolist())) from None
        arrays = {key: array for key, array in found.head._asdict().items() if array is not None}
        for part in whole_file(arrays, head.metadata()):
            output.write(part)
    kept_rows = len(rows.vectors) - mended - len(found.gave_way)
    if found.rows_short and not kept_rows:
        fix = "Give rows whose answers must stay to --keep."
        notes.append(warning(f"no rows were kept, so any other answer may have changed. {fix}"))
    return {
        "input": embeddings,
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
