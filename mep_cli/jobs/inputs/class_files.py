"""Reads a class matrix and its bias, once for all the shards that a process does."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np

from mep_cli.formats.blocks import Block, aligned_empty
from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array, File, OpenOptions, ReadPlan
from mep_cli.formats.registry import open_file
from mep_cli.jobs.inputs.class_matrix import ClassMatrix, precision_for, room_for
from mep_cli.jobs.inputs.sources import Source, Sources
from mep_cli.jobs.inputs.values import as_floats
from mep_cli.rules.errors import MepError
from mep_cli.storage import paths
from mep_cli.storage.identity import Identity
from mep_cli.storage.reader import ByteReader

_lock = threading.Lock()  # A Dask worker does several shards at once.
_last: dict[object, ClassMatrix] = {}


@contextmanager
def _opened(source: Source, content: Content, sources: Sources, lead: File) -> Iterator[Array]:
    """In a reading of its own, since the file may be that of the embeddings."""
    if sources.paths.count(source.path) > 1 and not paths.is_file(source.path):
        raise MepError(
            f"{source.path}: is a stream, but the class matrix has to be read whole before the "
            "first row. Save it to a file of its own."
        )
    is_lead = source.path == sources.scores.path
    options = OpenOptions(sources.hints, None if is_lead else lead, content == "scores")
    others = (side for side in sources.sides.values() if side not in (source, sources.scores))
    taken = {side.name for side in others if side.path == source.path and side.name}
    with closing(ByteReader.open(source.path)) as reader:
        file = open_file(reader, options)
        array = file.select(source.name, content, taken)
        if isinstance(file.header_doubt, MepError):
            raise file.header_doubt
        file.notes += [file.header_doubt] if file.header_doubt else []
        yield array


def _shape_of(block: Block, first: int, name: str) -> tuple[int, ...]:
    for axis in block.axes:
        if axis.width is None:
            at = int((axis.lengths != axis.lengths[0]).argmax())
            raise MepError(
                f"{name}: the vector of class {first + at} has {axis.lengths[at]} numbers, but "
                f"that of class {first} has {axis.lengths[0]}. Give all the same width."
            )
    return (block.length, *(axis.width or 0 for axis in block.axes))


def _whole(array: Array, precision: np.dtype) -> np.ndarray:
    """If its shape is known, it is never held twice."""
    if len(array.shape) > 2 or not array.shape:
        raise MepError(f"{array.name}: has {len(array.shape)} axes. Give one row for each class.")
    known = math.prod(size or 0 for size in array.shape)
    with room_for(known * precision.itemsize, array.name):
        values = aligned_empty(known, precision)
    classes, used, width = 0, 0, None
    for block in array.blocks(ReadPlan()):
        count, *own = _shape_of(block, classes, array.name)
        if width not in (None, own):
            raise MepError(
                f"{array.name}: its vectors change their width at class {classes}. Give all the "
                "same width."
            )
        if (end := used + len(block.values)) > len(values):
            expected = max(end, (array.shape[0] or 0) * end // (classes + count))
            with room_for(expected * precision.itemsize, array.name):
                larger = aligned_empty(expected if array.shape[0] else 2 * end, precision)
            larger[:used] = values[:used]
            values = larger
        values[used:end] = as_floats(block, precision).values
        classes, used, width = classes + count, end, own
    return values[:used].reshape(classes, *width or ())


def _read(sources: Sources, embeddings: Array) -> ClassMatrix:
    sides, lead = sources.sides, embeddings.file
    with ExitStack() as stack:
        source = sides.get("dot") or sides["cosine"]
        arrays = [stack.enter_context(_opened(source, "scores", sources, lead))]
        if "bias" in sides:
            arrays.append(stack.enter_context(_opened(sides["bias"], "numbers", sources, lead)))
        precision = precision_for({array.name: array.dtype for array in (embeddings, *arrays)})
        (name, vectors), *bias = ((array.name, _whole(array, precision)) for array in arrays)
    matrix = ClassMatrix.of(name, vectors, "cosine" in sides, bias[0] if bias else None)
    return replace(matrix, notes=tuple(note for array in arrays for note in array.file.notes))


def class_matrix_for(sources: Sources, embeddings: Array) -> ClassMatrix:
    def state(path: str) -> object:
        """A stream is never the same twice."""
        return Identity.of(path) if paths.is_file(path) else object()

    held = tuple((name, source, state(source.path)) for name, source in sources.held.items())
    key = held, sources.hints, precision_for({embeddings.name: embeddings.dtype})
    with _lock:
        if key not in _last:
            _last.clear()
            _last[key] = _read(sources, embeddings)
        return _last[key]
