"""Finds the array that each source means."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Ambiguous, Array
from mep_cli.jobs.inputs import advice, class_names
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.class_files import class_matrix_for
from mep_cli.jobs.inputs.files import Files, open_files, read_ahead
from mep_cli.jobs.inputs.partitions import PartitionColumn, partition_value
from mep_cli.jobs.inputs.products import Products
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Sources


def _content_of(name: str, sources: Sources) -> Content:
    if name == "labels" and "ids" in sources.sides:
        return "ids"
    return "scores" if name == "first" else SIDE_INPUTS[name].content


def _select(name: str, sources: Sources, files: Files, taken: Collection[str]) -> Array:
    source, content = sources.all[name], _content_of(name, sources)
    file = files[source.path]
    if name == read_ahead(sources) and file.is_table:
        file = files.second_readings.get(source.path, file)
    may_be_in_path = source.path and content != "scores" and name != read_ahead(sources)
    if may_be_in_path and source.name and not file.has(source.name):
        value = partition_value(source.path, source.name)
        if value is not None:
            return PartitionColumn(file, source.name, value, content)
    try:
        return file.select(source.name, content, taken)
    except Ambiguous as error:
        raise advice.on_several_lists(error, sources) if name == "first" else error from None


def _taken(name: str, sources: Sources, files: Files, found: Mapping[str, Array]) -> set[str]:
    """The keys in its file that have another use. Targets and their scores share side inputs."""
    path, twins = sources.all[name].path, ("first", "scores")
    homes = {path, sources.first.path, sources.scores.path} if name in twins else {path}
    held = {s.name for s in sources.held.values() if s.path == path and s.name}
    return (set() if files[path].is_table else held) | {
        key
        for other, array in found.items()
        if sources.all[other].path in ({path} if other in twins else homes)
        for key in array.keys
    }


def find_arrays(sources: Sources, files: Files) -> tuple[Array, dict[str, Array]]:
    """The first array, and the side inputs.

    Those with names are found first, so that one without is found among those that are left.
    """
    found: dict[str, Array] = {}
    for name in sorted(sources.streamed, key=lambda name: sources.all[name].name is None):
        found[name] = _select(name, sources, files, _taken(name, sources, files, found))
    if sources.held:
        scores = "scores" if "scores" in found else "first"
        found[scores] = Products(found[scores], class_matrix_for(sources, found[scores]))
    class_names.check_like_first_shard(found, sources)
    class_names.match_by_name(found, sources)
    return found["first"], {name: found[name] for name in sources.sides if name in found}


@contextmanager
def open_arrays(sources: Sources) -> Iterator[Arrays]:
    with open_files(sources) as files:
        yield Arrays(*find_arrays(sources, files), sources, files.watch)
