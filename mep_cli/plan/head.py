"""What `dot` or `cosine` stands for, in every command: a weight, and all that belongs to it."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from mep_cli.files import checkpoints, paths
from mep_cli.files.columns import Columns, has, select
from mep_cli.files.file import File
from mep_cli.files.heads import HeadNotes
from mep_cli.job.job import Job
from mep_cli.plan.feeds import read_alone
from mep_cli.plan.opening import Files
from mep_cli.plan.sources import Location, Sources
from mep_cli.rows.values import Lists, as_floats
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import show_shape
from mep_cli.rules.names import numbers_in
from mep_cli.rules.spelling import listed

AS_FLOATS = "Multiply the weight out, and save it as floats."
# As PyTorch, scikit-learn, Keras and textbooks name a layer's two parts.
_WEIGHT = re.compile(r"(.*?)(?:weights?|coef|kernel|(?<![a-z])w)(\d+|_\w+)?_?", re.IGNORECASE)
_BIAS = re.compile(r"(.*?)(?:bias(?:es)?|intercept|(?<![a-z])b)(\d+|_\w+)?_?", re.IGNORECASE)
# What a model's config.json may do to its logits, and the `scale` that does the same.
_SCALINGS = {
    "logit_scale": lambda value: value,
    "lm_head_multiplier": lambda value: value,
    "logits_scaling": lambda value: 1 / value,
}
_CAP = "final_logit_softcapping"


class _Head(NamedTuple):
    weight: Location
    bias: Location | None = None
    notes: HeadNotes | None = None


def _layers(names: Collection[str], part: re.Pattern[str]) -> dict[tuple[str, ...], str]:
    """Those names that are such a part, by the rest of the name, which is their layer's."""
    return {found.groups(""): found[0] for found in map(part.fullmatch, names) if found}


def _no_tensor(source: Location, names: Collection[str], is_tied: bool) -> MepError:
    if not (name := source.name):
        return MepError(f"{source.path}: has {listed(list(names))}. Name one after a colon.")
    problem = f"{source.path}: has no tensor {name!r}"
    forms = f"{name}_", f"{name.removesuffix('weight')}qweight"
    if packed := [key for key in names if key.startswith(forms)]:
        return MepError(f"{problem}, only {listed(packed)}, which mep cannot unpack. {AS_FLOATS}")
    alike = get_close_matches(name, names, cutoff=0)
    embeddings = [key for key in names if re.search("embed|wte", key)][:3] * is_tied
    tied = " A head that is tied to the embeddings is stored only as those." * bool(embeddings)
    alike = list(dict.fromkeys(alike + embeddings))
    return MepError(f"{problem}. It has {len(names):,}, such as {listed(alike)}.{tied}")


def _in_checkpoint(source: Location) -> Location:
    """In the file that has it, if it is named in a model's folder or in an index."""
    entry = checkpoints.entry_of(source.path)
    if not checkpoints.is_index(entry):
        return replace(source, path=entry)
    homes = checkpoints.read_index(entry)
    if (name := source.name or _only_weight(homes)) not in homes:
        raise _no_tensor(source, homes, _may_be_tied(entry))
    layer = name[: name.rfind(".") + 1]
    for key, home in homes.items():
        if key.startswith(layer) and "scale" in key[len(layer) :] and home != homes[name]:
            raise MepError(f"{entry}: has {name!r} and its {key!r} in two files. Save them in one.")
    if not paths.is_file(homes[name]):
        raise MepError(f"{homes[name]}: is missing, and {entry} has {name!r} there. Download it.")
    return replace(source, path=homes[name], name=name)


def in_checkpoints(sources: Sources) -> Sources:
    """A model's folder is no dataset. The folder of the embeddings themselves is one."""
    own = (sources.first.path, sources.scored.path)
    uses = (use for use in (*sources.held, "against_dot", "against_bias") if use in sources)
    found = {use: sources[use] for use in uses if sources[use].path not in own}
    return sources.changed({use: _in_checkpoint(source) for use, source in found.items()})


def _may_be_tied(path: str) -> bool:
    return checkpoints.config_beside(path).get("tie_word_embeddings") is not False


def _only_weight(names: Collection[str]) -> str:
    """Its name, if there is nothing but one layer's weight and bias."""
    weights, biases = _layers(names, _WEIGHT), _layers(names, _BIAS)
    is_one_layer = len(names) == 2 and weights.keys() == biases.keys()
    return next(iter(weights.values()), "") if is_one_layer or len(names) == 1 else ""


def _check_scaling(weight: Location, classes: int | None) -> None:
    config = checkpoints.config_beside(weight.path)
    if isinstance(words := config.get("vocab_size"), int) and words > (classes or words):
        return  # It is not the head that gives the logits.
    for key in (*_SCALINGS, _CAP):
        if not (value := config.get(key)):
            continue
        said = f"{weight.path}: the config.json beside it has {key} {str(value)[:40]}"
        if key == _CAP or not isinstance(value, int | float):
            raise MepError(
                f"{said}, which mep cannot apply. For the logits without it, add --scale 1."
            )
        if (scale := _SCALINGS[key](value)) != 1:
            raise MepError(
                f"{said}. For the model's logits, add --scale {scale!r}. If the embeddings are "
                "scaled already, add --scale 1."
            )


def _bias_of(
    weight: Location, classes: int | None, homes: Mapping[str, str], files: Files
) -> Location | None:
    """The one of its layer. That of a layer which has no weight may be a tied head's."""

    def shape_of(name: str) -> tuple[int | None, ...]:
        with files.opened(homes[name], "numbers") as file:
            return select(file, name, "numbers").shape

    own, biases = _WEIGHT.fullmatch(weight.name or ""), _layers(homes, _BIAS)
    if own and (name := biases.get(own.groups(""))):
        is_stored = classes and paths.is_file(homes[name])
        if is_stored and sum(size != 1 for size in shape_of(name)) > 1:
            return None
        return replace(weight, path=weight.path if weight.parts else homes[name], name=name)
    for layer in sorted(biases.keys() - _layers(homes, _WEIGHT).keys()) if classes else ():
        path = homes[name := biases[layer]]
        if (
            paths.is_file(path)
            and name != weight.name
            and shape_of(name) in ((classes,), (1, classes))
        ):
            raise MepError(
                f"{path}: cannot tell whether {name!r} is the bias of {weight.name!r}. If it "
                "is, give it to --bias, as FILE:NAME. If not, add --no-bias."
            )
    return None


def _read(weight: Location, wants_bias: bool, may_be_scaled: bool, files: Files) -> _Head:
    with files.opened(path := weight.files[0], "scores") as file:
        notes = None if weight.parts or weight.name not in (None, "weight") else HeadNotes.of(file)
        name = "weight" if notes else weight.name or _only_weight(file.names)
        weight, homes = replace(weight, name=name or None), dict.fromkeys(file.names, path)
        is_model = file.format == "safetensors" and not (notes or weight.parts)
        if is_model and name and name not in homes:
            raise _no_tensor(weight, homes, _may_be_tied(path))
        is_array = not (file.is_table or weight.parts) and has(file, name)
        classes = (*select(file, name, "scores").shape, None)[0] if is_array else None
    if is_model:
        homes = checkpoints.tensors_beside(path) | homes
        if may_be_scaled:
            _check_scaling(weight, classes)
    return _Head(weight, _bias_of(weight, classes, homes, files) if wants_bias else None, notes)


def _columns_of(head: HeadNotes, file: File) -> str | None:
    """Those that it was fitted on, if the table has them. Names that only count, such as 0 to 7,
    are as well those of a wider table, and there say nothing."""
    names = head.columns or []
    if not (names and file.has_header and has(file, wanted := ",".join(names))):
        return None
    if sorted(numbers_in(names)) in (list(range(n, n + len(names))) for n in (0, 1)):
        family = re.sub("[0-9]+", "0", names[0])
        if sum(re.sub("[0-9]+", "0", name) == family for name in file.names) != len(names):
            return None
    return wanted


def _as_used(notes: HeadNotes, job: Job) -> HeadNotes:
    """Cuts are lost with any option that changes the scores. Cosines are in other units than a
    head's own scores, so they lose its temperature too."""
    changes = [name for name in ("cosine", "bias", "lower_is_better") if job.has(name)]
    changes += ["no_bias"] * job.no_bias
    if notes.has_tags and changes and job.command in ("predict", "stats"):
        raise MepError(
            f"{job.spelling.option(changes[0])} cannot go with a head of tags, whose tags are its "
            "own scores above 0. Give it to --dot as it is."
        )
    if job.has("cosine"):
        notes = replace(notes, temperature=None)
    return notes.without_cuts() if changes or job.has("scale") else notes


def with_head(sources: Sources, files: Files) -> Sources:
    """With the bias and the notes that belong to its class matrix, unless they were typed."""
    use, job = "dot" if "dot" in sources else "cosine", sources.job
    if sources.has_read_head or use not in sources:
        return sources
    has_bias = use == "dot" and not job.no_bias
    bias, other_bias = sources.get("bias"), sources.get("against_bias")
    head = _read(sources[use], has_bias and not bias, use == "dot" and job.scale is None, files)
    found = {use: head.weight, "bias": bias or head.bias}
    if "against_dot" in sources:
        other = _read(sources["against_dot"], has_bias and not other_bias, False, files)
        found |= {"against_dot": other.weight, "against_bias": other_bias or other.bias}
        ours, theirs = (each.notes and each.notes.classes for each in (head, other))
        if ours and theirs and ours != theirs:
            raise MepError(f"{other.weight.path}: has other classes. Give two forms of one head.")
    notes = replace(head.notes, classes=None) if head.notes and job.has("class_ids") else head.notes
    return replace(sources.changed(found), head=notes and _as_used(notes, job), has_read_head=True)


def with_columns_of_head(sources: Sources, files: Files) -> Sources:
    first = sources.first
    if first.name or not sources.head:
        return sources
    return sources.changed(
        {"first": replace(first, name=_columns_of(sources.head, files[first.path]))}
    )


def scale_of(sources: Sources) -> float | None:
    """The one that was typed, or else the one that a mended head has noted."""
    noted = sources.head.scale if sources.head and "dot" in sources else None
    return noted if sources.job.scale is None else sources.job.scale


def _all_floats(columns: Columns) -> np.ndarray:
    parts = (Lists.of(part, columns.dtype) for part in read_alone(columns))
    return np.concatenate([[], *(as_floats(part, FLOAT64).values for part in parts)])


def weight_scale_of(weight: Columns, files: Files) -> np.ndarray | None:
    """What a checkpoint keeps beside a quantised weight: one factor, or one for each class."""
    if (
        not (weight.dtype.kind in "iu" or weight.dtype.name.startswith("float8"))
        or len(weight.keys) != 1
    ):
        return None
    names, (key,), path = weight.file.names, weight.keys, weight.file.reader.path

    def numbers(name: str) -> tuple[Columns, np.ndarray]:
        with files.opened(path, "numbers") as file:
            return (columns := select(file, name, "numbers")), _all_floats(columns)

    module, own = re.escape(key[: key.rfind(".") + 1]), f"{key}_scale"
    of_a_code = re.compile(
        rf"{module}(?!input_|output_)(weight\.)?[^.]*(scale|zero|offset|SCB)[^.]*"
    )
    for name in filter(of_a_code.fullmatch, names):
        is_a_weights = name == key or (name.endswith("_scale") and name[:-6] in names)
        if not (is_a_weights or ("zero" in name and not numbers(name)[1].any())):
            problem = f"{weight.name}: is quantised with {name!r}, which mep cannot apply."
            raise MepError(f"{problem} {AS_FLOATS}")
    if own not in names:
        return None
    scale, factors = numbers(own)
    if len(factors) != 1 and (
        scale.shape[0] == 1 or math.prod(n or 1 for n in scale.shape[1:]) > 1
    ):
        raise MepError(
            f"{scale.name}: has shape {show_shape(scale.shape)}, which is neither one number nor "
            f"one for each class. {AS_FLOATS}"
        )
    return factors
