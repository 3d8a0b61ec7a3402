"""The one interface behind which every format is read and written."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from mep_cli.formats.blocks import Block
from mep_cli.formats.stream import Input
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape

# What an array is wanted for, which decides the columns that can be meant and how text is parsed.
Role = Literal["scores", "mask", "labels", "groups"]

CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class ChunkSize:
    """By bytes, unless the user gave a number of rows."""

    rows: int | None = None

    def records(self, record_bytes: float, record_rows: int = 1) -> int:
        if self.rows:
            return max(1, self.rows // max(1, record_rows))
        # A row's results take room too, however narrow it is.
        return max(1, int(CHUNK_BYTES // max(record_bytes, 32 * record_rows, 1)))


@dataclass(frozen=True)
class TextOptions:
    header: bool | None = None  # What the user said of the first line.
    # For a source beside a first argument that is text: the names in that file's header.
    leader_names: tuple[str, ...] | None = None
    holds_scores: bool = True


class Array(ABC):
    """One array of a file, read once from its first record to its last."""

    file: "File"
    name: str  # For messages.
    keys: tuple[str, ...]  # The member or the columns.
    dtype: np.dtype
    shape: Shape

    @abstractmethod
    def blocks(self, size: ChunkSize) -> Iterator[Block]:
        """Blocks of at least one record. A slow pipe may give smaller ones than were asked for."""

    def flattened(self, axes: int) -> "Array | None":
        """The same values with the first `axes` axes as one, if they can be read that way."""
        return self if axes == 1 else None


class File(ABC):
    """An open file or stream."""

    format: str  # Its name in the registry.
    names: Sequence[str] = ()  # Of its columns or arrays.
    is_table = False
    header_names: tuple[str, ...] | None = None  # Of delimited text only.
    first_row_is_doubtful = False  # Whether it could as well be a header.
    count_hint = ""  # What to try if it has a row more or less than another file.

    def __init__(self, source: Input) -> None:
        self.source = source
        self.name = source.name
        self.notes: list[str] = []  # What the user should know of how it was read.

    @abstractmethod
    def select(self, name: str | None, role: Role, taken: Collection[str]) -> Array:
        """The array called `name`, or else the only candidate whose keys are not `taken`."""

    def other_keys(self, keys: Collection[str]) -> list[str]:
        given = set(keys)
        return [name for name in self.names if name not in given]

    def arguments(self, names: Sequence[str]) -> str:
        """What to type to pick each of `names`."""
        typed = [shlex.quote(f"{self.source.argument}:{name}") for name in names]
        if self.source.argument == "-":  # An argument that starts with a dash would be an option.
            typed = [shlex.quote(f":{name}") for name in names]
        more = f" and {len(typed) - 12} more" if len(typed) > 12 else ""
        return "  ".join(typed[:12]) + more

    def ambiguous(self, role: Role, names: Sequence[str], why: str = "") -> MepError:
        return MepError(
            f"{self.name}: cannot tell which are the {role}{why}. "
            f"Name them, as one of:  {self.arguments(names)}"
        )


@dataclass(frozen=True)
class Layout:
    """What a writer will be given."""

    source: Array  # The scores, whose file may have more to carry along.
    dtype: np.dtype
    shape: Shape
    added_name: str | None = None  # Keep the scores, and add the results under this name.
    like_source: bool = True  # Whether a row of results is as long as its row of scores.
    metadata: Mapping[str, str] = field(default_factory=dict)


class Sink(Protocol):
    """Where a writer's bytes go."""

    name: str
    can_rewrite: bool

    def write(self, data: bytes | memoryview) -> int: ...

    def rewrite_start(self, data: bytes) -> None: ...


class Writer(ABC):
    """Until `finish`, what has been written must not pass for a whole file."""

    # A pipe of this format would look whole where it stops, unless these bytes follow.
    failure_mark = b""

    def __init__(self, sink: Sink, layout: Layout) -> None:
        self.sink = sink
        self.layout = layout
        self.notes: list[str] = []

    @abstractmethod
    def write(self, block: Block) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...
