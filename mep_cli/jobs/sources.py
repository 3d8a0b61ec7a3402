"""What the arguments that name inputs mean."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from mep_cli.rules.errors import MepError

# "first" is the scores, or the targets for `verify`, whose scores are then the "reference".
Use = Literal["first", "reference", "mask", "labels", "groups", "column_groups", "where"]


@dataclass(frozen=True)
class Source:
    path: str  # "-" is standard input.
    name: str | None = None

    @property
    def is_glob(self) -> bool:
        return glob.escape(self.path) != self.path and not os.path.lexists(self.path)

    @property
    def is_dataset(self) -> bool:
        return self.path != "-" and (os.path.isdir(self.path) or self.is_glob)


@dataclass(frozen=True)
class Inputs:
    sources: Mapping[Use, Source]
    header: bool | None = None
    chunk_rows: int | None = None
    shared: tuple[Use, ...] = ()  # In a dataset, the sources that are one file for all shards.

    @property
    def first(self) -> Source:
        return self.sources["first"]


def _parse(argument: str, first: Source | None) -> Source:
    colons = [at for at, sign in enumerate(argument) if sign == ":"]
    splits = [
        (argument[:at], argument[at + 1 :] or None) for at in [len(argument), *reversed(colons)]
    ]
    for path, name in splits:
        if path == "-" or os.path.exists(path):
            return Source(path, name)
        if not path and name:
            return Source(first.path if first else "-", name)
    for path, name in splits:
        if Source(path).is_glob and next(glob.iglob(path, recursive=True), None):
            return Source(path, name)
    path = splits[-1][0]
    if Source(path).is_glob:
        raise MepError(f"{argument}: matches no file. Check the pattern.")
    raise MepError(f"{argument or repr('')}: no such file. Check the path.")


def parse_inputs(
    scores: str,
    mask: str | None,
    labels: str | None,
    groups: str | None,
    column_groups: str | None,
    where: str | None,
    header: bool | None,
    reference: str | None = None,
    chunk_rows: int | None = None,
) -> Inputs:
    arguments: dict[Use, str | None] = {
        "reference": reference,
        "mask": mask,
        "labels": labels,
        "groups": groups,
        "column_groups": column_groups,
        "where": where,
    }
    given = {use: argument for use, argument in arguments.items() if argument is not None}
    if sum(use in given for use in ("mask", "labels", "groups")) != 1:
        raise MepError("name the positives with exactly one of --mask, --labels and --groups.")
    if "column_groups" in given and "groups" not in given:
        raise MepError("--column-groups gives the columns' ids. Add --groups for the rows'.")
    first = _parse(scores, None)
    sources: dict[Use, Source] = {"first": first}
    sources |= {use: _parse(argument, first) for use, argument in given.items()}
    if sum(source == Source("-") for source in sources.values()) > 1:
        raise MepError(
            "standard input is one stream, but - is given twice. Name its columns, as in "
            ":logits --labels :label, or pass the other with <(...)."
        )
    for source in sources.values():
        if source.is_dataset and not first.is_dataset:
            raise MepError(f"{source.path}: is a dataset, but {scores} is one file. Name one file.")
    return Inputs(sources, header, chunk_rows)
