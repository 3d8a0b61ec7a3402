"""Opens a command's files."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager

from mep_cli.files import paths
from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import File
from mep_cli.files.formats import FORMATS, EmptyFile, open_file
from mep_cli.files.roles import Role
from mep_cli.job.parse import needs_ids
from mep_cli.plan.sources import Sources
from mep_cli.rows.inputs import USES
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints


class Files(dict[str, File]):
    """Those that are read in step, each once, by its path."""

    def __init__(self, sources: Sources) -> None:
        self.sources, self.watch = sources, paths.Watch(sources.paths)
        self._streams: dict[str, ByteReader] = {}  # Those that have to be read more than once.

    def _reader(self, path: str) -> ByteReader:
        sources = self.sources
        early = [at.path for use, at in sources.by_use.items() if USES[use].is_read_whole]
        if (groups := sources.get("groups")) and "column_groups" not in sources:
            # For `verify`, a :NAME may turn out to be in the file of the scores.
            early += [groups.path, sources.scored.path if groups.path == sources.first.path else ""]
        if paths.is_file(path) or path not in early:
            return ByteReader.open(path)
        if path not in self._streams:
            self._streams[path] = ByteReader.open(path)
        return self._streams[path].again()

    @contextmanager
    def opened(self, path: str, role: Role) -> Iterator[File]:
        """A reading of its own. The hints speak of the scores' file or, if that is not text, of
        targets that have a header."""
        scores, first = (self.get(s.path) for s in (self.sources.scored, self.sources.first))
        has_header = first and first.delimiter and first.has_header
        lead = first if has_header and scores and not scores.delimiter else scores
        reader = self._reader(path)
        try:
            is_lead = path == self.sources.scored.path
            yield open_file(reader, self.sources.job.hints, None if is_lead else lead, role)
        finally:
            # A thread may still be waiting on a pipe when we leave.
            if not (reader.can_stall or path in self._streams):
                reader.close()


def check_hints_apply(hints: Hints, files: Collection[File], has_qrels: bool = False) -> None:
    has_text = has_qrels or any(FORMATS[file.format].is_text for file in files)
    if hints.encoding is not None and not has_text:
        raise MepError("--encoding is for text, and no input is. Leave it out.")
    delimiters = {file.delimiter for file in files} - {None}
    for name in ("header", "delimiter", "quote", "footer"):
        if (value := getattr(hints, name)) is not None and not delimiters:
            flag = "--no-header" if value is False else f"--{name}"
            raise MepError(f"{flag} is for CSV and the like, and no input is. Leave it out.")
    has_one_column = any(file.delimiter and len(file.names) == 1 for file in files)
    if hints.delimiter and hints.delimiter not in delimiters and not has_one_column:
        raise MepError(
            f"--delimiter: no input has cells with {hints.delimiter!r} between them. Leave it out."
        )
    if hints.no_end_marker and all(file.format != "arrow" for file in files):
        raise MepError("--no-end-marker is for Arrow streams, and no input is one. Leave it out.")


@contextmanager
def open_files(sources: Sources) -> Iterator[Files]:
    """If one changes meanwhile, that is the error, whatever else it led to."""
    files, may_be_run = Files(sources), sources.job.is_run or sources.scored.name == "score"
    with ExitStack() as stack:
        try:
            for use, at in [("first", sources.scored), *sources.by_use.items()]:
                if at.path not in files and not USES[use].is_read_whole:
                    is_run = USES[use].role == "scores" and may_be_run
                    opened = files.opened(at.path, "run" if is_run else USES[use].role)
                    files[at.path] = stack.enter_context(opened)
            if sources.job.is_run and not {"query", "document"} <= {
                *files[sources.scored.path].names
            }:
                raise needs_ids(sources.job.spelling)
            yield files
        except Exception:
            files.watch.check()
            raise


def is_empty(path: str, hints: Hints) -> bool:
    """Whether it has no bytes, or is whole and has no lines. A stream cannot be looked at."""
    try:
        if not paths.is_file(path):
            return False
        with closing(ByteReader.open(path)) as reader:
            file = open_file(reader, hints)
            # Any line of words passes for a header, and so would the page of a failed download.
            return not (file.delimiter and any(file.names)) and not file.has_lines()
    except MepError as error:
        return isinstance(error, EmptyFile)
