"""What the arguments that name inputs mean."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.rules.errors import MepError
from mep_cli.rules.spelling import Spelling
from mep_cli.storage import listing, paths


@dataclass(frozen=True)
class Source:
    """Where an input is: FILE or FILE:NAME."""

    path: str  # "-" is standard input.
    name: str | None = None

    @property
    def is_dataset(self) -> bool:
        return self.path != "-" and (paths.is_folder(self.path) or listing.is_glob(self.path))


@dataclass(frozen=True)
class Sources:
    """Where all of a command's inputs are, and how to read them."""

    first: Source  # The scores or, for `verify`, the targets.
    sides: Mapping[str, Source]  # By their names in `SIDE_INPUTS`.
    header: bool | None = None
    common: tuple[str, ...] = ()  # In a dataset, the side inputs that are one file for all shards.

    @property
    def all(self) -> dict[str, Source]:
        return {"first": self.first, **self.sides}

    @property
    def paths(self) -> list[str]:
        return [source.path for source in self.all.values()]

    def moved(self, new_path: Callable[[str], str]) -> "Sources":
        sides = {n: replace(side, path=new_path(side.path)) for n, side in self.sides.items()}
        return replace(self, first=replace(self.first, path=new_path(self.first.path)), sides=sides)


def _parse(argument: str, first: Source | None) -> Source:
    colons = [at for at, sign in enumerate(argument) if sign == ":"]
    splits = [
        (argument[:at], argument[at + 1 :] or None) for at in [len(argument), *reversed(colons)]
    ]
    for path, name in splits:
        if path == "-" or paths.exists(path):
            return Source(path, name)
        if not path and name:
            return Source(first.path if first else "-", name)
    for path, name in splits:
        if listing.is_glob(path) and listing.has_match(path):
            return Source(path, name)
    if listing.is_glob(splits[-1][0]):
        raise MepError(f"{argument}: matches no file. Check the pattern.")
    raise MepError(f"{argument or repr('')}: no such file. Check the path.")


def _check_combination(given: Mapping[str, str]) -> None:
    flag = Spelling.FLAGS.option
    *ways, last = [name for name, side in SIDE_INPUTS.items() if side.names_positives]
    if sum(SIDE_INPUTS[name].names_positives for name in given) != 1:
        listed = f"{', '.join(map(flag, ways))} and {flag(last)}"
        raise MepError(f"name the positives with exactly one of {listed}.")
    for name in given:
        if (needed := SIDE_INPUTS[name].needs) and needed not in given:
            raise MepError(f"{flag(name)} goes with {flag(needed)}. Add that, or leave it out.")


def parse_sources(first: str, sides: Mapping[str, str | None], header: bool | None) -> Sources:
    given = {name: argument for name, argument in sides.items() if argument is not None}
    _check_combination(given)
    leader = _parse(first, None)
    sources = Sources(leader, {name: _parse(text, leader) for name, text in given.items()}, header)
    if sum(source == Source("-") for source in sources.all.values()) > 1:
        raise MepError(
            "standard input is one stream, but - is given twice. Name its columns, as in "
            ":logits --labels :label, or pass the other with <(...)."
        )
    for source in sources.sides.values():
        if source.is_dataset and not leader.is_dataset:
            raise MepError(f"{source.path}: is a dataset, but {first} is one file. Name one file.")
    return sources
