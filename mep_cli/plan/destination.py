"""What `-o` and `--to` mean for a given input."""

from collections.abc import Mapping, Sequence

from mep_cli.files.file import File
from mep_cli.files.formats import FORMATS, Format, by_suffix, in_format, split_suffixes
from mep_cli.files.paths import exists, is_folder, is_stream, is_taken
from mep_cli.files.results import Result
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen

_MATRICES = ("targets", "levels", "tuned")  # The contents that need no table.


@frozen
class Destination:
    path: str | None = None  # None is the default; "-" is standard output.
    added_name: str | None = None
    format: str | None = None
    flag: str = "-o"  # The option that names it.
    is_shard: bool = False  # Whether it is one file of a folder.
    is_for_all: bool = False  # Whether all the shards of a dataset go to it.
    is_in_memory: bool = False  # Whether the batches go back to a caller in Python.


def parse_destination(argument: str | None, to: str | None, is_dataset: bool) -> Destination:
    if argument == "":
        raise MepError("-o is empty. Give a path, or - for standard output.")
    if argument is None or is_taken(argument):
        return Destination(argument, None, to)
    path, colon, name = argument.rpartition(":")
    splits = is_dataset or not path or path == "-" or exists(path) or by_suffix(path)
    if colon and name and "/" not in name and not by_suffix(name) and splits:
        return Destination(path or None, name, to)
    return Destination(argument, None, to)


def _default_path(input_path: str, format_: Format, keeps_format: bool, tag: str) -> str:
    stem, suffix, packing = split_suffixes(input_path)
    named = by_suffix(input_path)
    fits = named is None or named.is_akin_to(format_)
    if keeps_format and fits:
        return f"{stem}.{tag}{suffix}{packing}"
    return in_format(f"{stem}.{tag}{suffix or '.'}{packing}", format_)


def _format_of_file(path: str, file: File, own: Format, is_rows: bool) -> Format:
    named, suffix, input_path = by_suffix(path), split_suffixes(path)[1].lower(), file.reader.path
    # Both kinds of Arrow go by .arrow, and any delimiter by .txt.
    ambiguous = named is None or (named.is_akin_to(own) and suffix in (".arrow", ".txt"))
    if file.is_run and named is None and not is_rows:  # Runs go by any suffix.
        return own
    if not suffix or (ambiguous and suffix == split_suffixes(input_path)[1].lower()):
        return own
    if named is None:
        fitting = (known for known in FORMATS.values() if known.is_table or not is_rows)
        fix = ", ".join(known.suffixes[0] for known in fitting) + ", or add --to" * (not is_rows)
        raise MepError(f"{path}: no format has the suffix {suffix}. Use one of {fix}.")
    return named


def resolve(
    destination: Destination, results: Sequence[Result], metadata: Mapping[str, str]
) -> tuple[str, Format]:
    """The path and the format to write."""
    file, content = results[0].origin.file, metadata["mep.content"]
    tag, needs_table = "mep" if content == "targets" else content, content not in _MATRICES
    input_path, path, own = file.reader.path, destination.path, FORMATS[file.format]
    asked = FORMATS[destination.format] if destination.format else None
    is_sparse, is_ragged = "mep.sparse" in metadata, "mep.negatives" in metadata
    if is_ragged and not own.is_table:
        own = FORMATS["parquet"]
    if is_sparse and not own.has_names:
        own = FORMATS["npz"]
    if destination.is_for_all and own.holds == "arrays" and not needs_table:
        own = FORMATS["arrow"]
    if needs_table and not own.is_table:
        own = FORMATS["parquet" if content == "moved" else "csv"]
    if path is None and (input_path == "-" or is_stream(input_path) or input_path == "/dev/stdin"):
        path = "-"
    if path is None:
        format_ = asked or own
        path = _default_path(input_path, format_, asked is None and own.name == file.format, tag)
    elif is_folder(path) or path.endswith("/"):
        raise MepError(f"{path}: is a folder. Give {destination.flag} the name of a file.")
    elif destination.is_shard:
        format_ = asked or own
    elif asked:
        named, format_ = by_suffix(path), asked
        if named and not named.is_akin_to(asked):
            raise MepError(
                f"{path}: its suffix says {named.name}, but --to says {asked.name}. Drop one."
            )
    elif is_stream(path):
        format_ = by_suffix(path) or (
            FORMATS["arrow"] if own.name in ("parquet", "feather") else own
        )
    else:
        format_ = _format_of_file(path, file, own, content == "rows")
    if needs_table and not format_.is_table:
        what = "moved documents" if content == "moved" else content
        raise MepError(f"{path}: the {what} are a table. Write .parquet, .csv or .jsonl.")
    if is_ragged and not format_.is_table:
        raise MepError(
            f"{path}: an array cannot hold the rows of --negatives, which may differ in length. "
            "Write .parquet or .jsonl, or give --sparse for rows of one length."
        )
    if destination.is_for_all and format_.holds == "arrays":
        raise MepError(f"a dataset cannot be one stream of {format_.name}. Use --to arrow or npy.")
    if destination.added_name and not format_.has_names:
        raise MepError(
            f"{path}: a {format_.name} file has no names, so it cannot take "
            f"':{destination.added_name}'. Leave that out, or write another format."
        )
    if len(results) > 1 and not format_.has_names:
        why = "sparse targets need their" if is_sparse else "labels that are absent change the"
        raise MepError(
            f"{path}: a {format_.name} file holds one array, but {why} "
            "ids, so those must be written too. Write .npz, .safetensors or .parquet, "
            "with -o or --to."
        )
    return path, format_
