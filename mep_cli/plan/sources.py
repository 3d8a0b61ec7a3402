"""Where each of a job's inputs really is, once its folders and its head have been looked at."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import pyarrow as pa

from mep_cli.files import paths
from mep_cli.files.heads import HeadNotes
from mep_cli.job.job import LEARNERS, Job
from mep_cli.rows.inputs import USES
from mep_cli.rules.frozen import frozen
from mep_cli.rules.qrels import Qrels


@dataclass(frozen=True)
class Location:
    path: str  # "-" is standard input.
    name: str | None = None
    dataset: str | None = field(default=None, compare=False)  # As typed, if this is a shard of one.
    # Of a dataset that is read whole: its files, and a digest of them.
    parts: tuple[str, ...] = ()
    state: str | None = None
    # Of a shard: the columns whose one value is in a log, and not in its path.
    partition: Mapping[str, pa.Scalar] = field(default_factory=dict, compare=False)

    @property
    def is_dataset(self) -> bool:
        return self.path != "-" and (paths.is_folder(self.path) or paths.is_glob(self.path))

    @property
    def files(self) -> tuple[str, ...]:
        return self.parts or (self.path,)

    @property
    def is_listed(self) -> bool:
        return "," in (self.name or "")


@frozen
class Sources:
    job: Job
    by_use: Mapping[str, Location]
    qrels: Qrels | None = None
    head: HeadNotes | None = None  # If the class matrix has turned out to be a head file.
    has_read_head: bool = False
    is_part: bool = False  # Whether there are other rows than these, in other shards or batches.
    dimensions: tuple[str, ...] = ()  # The columns of embeddings that were read before these.
    # Of a shard: its name, the inputs that are one file for all shards, and the score columns
    # about which the labels of the whole dataset have left no doubt.
    shard: str | None = None
    common: tuple[str, ...] = ()
    settled_columns: tuple[str, ...] | None = None

    @classmethod
    def of(cls, job: Job, qrels: Qrels | None) -> "Sources":
        named = {use: Location(source.path, source.name) for use, source in job.sources.items()}
        for use in named.keys() & {"first", "scores", "against"} if job.is_run else ():
            named[use] = replace(named[use], name=named[use].name or "score")
        return cls(job=job, by_use={}, qrels=qrels).changed(named)

    def __contains__(self, use: str) -> bool:
        return use in self.by_use

    def __getitem__(self, use: str) -> Location:
        return self.by_use[use]

    def get(self, use: str) -> Location | None:
        return self.by_use.get(use)

    def changed(self, new: Mapping[str, Location | None]) -> "Sources":
        """None removes one."""
        every = {**self.by_use, **new}
        return replace(self, by_use={use: at for use in USES if (at := every.get(use))})

    def is_beside(self, use: str) -> bool:
        """Whether it was typed as :NAME."""
        return use in (typed := self.job.sources) and typed[use].is_beside

    @property
    def first(self) -> Location:
        return self.by_use["first"]

    @property
    def scored(self) -> Location:
        return self.get("scores") or self.first

    @property
    def held(self) -> dict[str, Location]:
        """The class matrix and its bias."""
        return {use: at for use, at in self.by_use.items() if use in ("dot", "cosine", "bias")}

    @property
    def has_vectors(self) -> bool:
        """Whether the first input has embeddings."""
        job = self.job
        return job.command in LEARNERS or job.has("dot") or job.has("cosine")

    @property
    def whole(self) -> dict[str, Location]:
        """Those that are the same for all shards. A dataset of them is read as one table."""
        has_many_files = any(at.is_dataset for at in self.held.values())
        extents = ("class", "column") if has_many_files else ("class",)
        return {use: at for use, at in self.by_use.items() if USES[use].extent in extents}

    @property
    def paths(self) -> list[str]:
        return [at.path for at in self.by_use.values()]

    @property
    def files(self) -> list[str]:
        return [path for at in self.by_use.values() for path in at.files]

    def moved(self, new_path: Callable[[str], str]) -> "Sources":
        def move(at: Location) -> Location:
            dataset, parts = at.dataset and new_path(at.dataset), tuple(map(new_path, at.parts))
            return replace(at, path=new_path(at.path), dataset=dataset, parts=parts)

        return self.changed({use: move(at) for use, at in self.by_use.items()})
