"""Opens a command's files, and finds the array that each source means."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array, File, TextOptions
from mep_cli.formats.registry import open_file
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.spelling import Spelling
from mep_cli.storage.reader import ByteReader


def _content_of(name: str) -> Content:
    return "scores" if name == "first" else SIDE_INPUTS[name].content


def select_arrays(sources: Sources, files: Mapping[str, File], spelling: Spelling) -> Arrays:
    """Named arrays first, so that one without a name is found among those that are left."""
    found: dict[str, Array] = {}
    for name, source in sorted(sources.all.items(), key=lambda pair: pair[1].name is None):
        file = files[source.path]
        taken = {key for array in found.values() if array.file is file for key in array.keys}
        found[name] = file.select(source.name, _content_of(name), taken)
    for name in sources.common:
        if SIDE_INPUTS[name].extent != "column" and set(found[name].shape[:-1]) - {1}:
            raise MepError(
                f"{found[name].name}: one mask for all shards must be one row. "
                "Otherwise give a folder with a file for each shard."
            )
    return Arrays(found["first"], {name: found[name] for name in sources.sides}, spelling)


@contextmanager
def open_arrays(sources: Sources) -> Iterator[Arrays]:
    with ExitStack() as stack:
        files: dict[str, File] = {}
        for name, source in sources.all.items():
            if source.path in files:
                continue
            first_header = files[sources.first.path].header_names if files else None
            holds_scores = _content_of(name) == "scores"
            reader = ByteReader.open(source.path)
            if reader.can_seek:  # A thread may still be waiting on a pipe when we leave.
                stack.callback(reader.close)
            options = TextOptions(sources.header, first_header, holds_scores)
            files[source.path] = open_file(reader, options)
        if sources.header is not None and all(f.header_names is None for f in files.values()):
            raise MepError(
                "--header and --no-header are for CSV and the like, and no input is. Leave it out."
            )
        yield select_arrays(sources, files, Spelling.FLAGS)
