"""Opens a command's files, and finds the array that each source means."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Ambiguous, Array, File, TextOptions
from mep_cli.formats.registry import open_file
from mep_cli.jobs.inputs import advice
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.storage.reader import ByteReader


def _content_of(name: str, sources: Sources) -> Content:
    if name == "labels" and "ids" in sources.sides:
        return "ids"
    return "scores" if name == "first" else SIDE_INPUTS[name].content


@contextmanager
def open_files(sources: Sources) -> Iterator[dict[str, File]]:
    """Each file once, by its path."""
    with ExitStack() as stack:
        files: dict[str, File] = {}
        for name, source in sources.all.items():
            if source.path in files:
                continue
            first_header = files[sources.first.path].header_names if files else None
            holds_scores = _content_of(name, sources) == "scores"
            reader = ByteReader.open(source.path)
            if reader.can_seek:  # A thread may still be waiting on a pipe when we leave.
                stack.callback(reader.close)
            options = TextOptions(sources.header, first_header, holds_scores)
            files[source.path] = open_file(reader, options)
        if sources.header is not None and all(f.header_names is None for f in files.values()):
            raise MepError(
                "--header and --no-header are for CSV and the like, and no input is. Leave it out."
            )
        yield files


def find_arrays(sources: Sources, files: Mapping[str, File]) -> tuple[Array, dict[str, Array]]:
    """The first array, and the side inputs.

    Those with names are found first, so that one without is found among those that are left.
    """
    found: dict[str, Array] = {}
    for name, source in sorted(sources.all.items(), key=lambda pair: pair[1].name is None):
        file = files[source.path]
        taken = {key for array in found.values() if array.file is file for key in array.keys}
        try:
            found[name] = file.select(source.name, _content_of(name, sources), taken)
        except Ambiguous as error:
            raise advice.on_several_lists(error, sources) if name == "first" else error from None
    return found["first"], {name: found[name] for name in sources.sides}


@contextmanager
def open_arrays(sources: Sources) -> Iterator[Arrays]:
    with open_files(sources) as files:
        yield Arrays(*find_arrays(sources, files), sources)
