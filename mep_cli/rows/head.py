"""What `dot` or `cosine` stands for, in every command: a weight, and all that belongs to it."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from mep_cli.files import checkpoints, paths
from mep_cli.files.columns import has, select
from mep_cli.files.file import File
from mep_cli.files.heads import HeadNotes
from mep_cli.rows.opening import Files
from mep_cli.rows.sources import Source, Sources
from mep_cli.rules.errors import MepError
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
    weight: Source
    bias: Source | None = None
    notes: HeadNotes | None = None


def _layers(names: Collection[str], part: re.Pattern[str]) -> dict[tuple[str, ...], str]:
    """Those names that are such a part, by the rest of the name, which is their layer's."""
    return {found.groups(""): found[0] for found in map(part.fullmatch, names) if found}


def _no_tensor(source: Source, names: Collection[str], is_tied: bool) -> MepError:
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


def _in_checkpoint(source: Source) -> Source:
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
    uses = (use for use in (*sources.held, "against_dot", "against_bias") if use in sources.sides)
    found = {use: sources.sides[use] for use in uses if sources.sides[use].path not in own}
    return sources.with_sides({use: _in_checkpoint(source) for use, source in found.items()})


def _may_be_tied(path: str) -> bool:
    return checkpoints.config_beside(path).get("tie_word_embeddings") is not False


def _only_weight(names: Collection[str]) -> str:
    """Its name, if there is nothing but one layer's weight and bias."""
    weights, biases = _layers(names, _WEIGHT), _layers(names, _BIAS)
    is_one_layer = len(names) == 2 and weights.keys() == biases.keys()
    return next(iter(weights.values()), "") if is_one_layer or len(names) == 1 else ""


def _check_scaling(weight: Source, classes: int | None) -> None:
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
    weight: Source, classes: int | None, homes: Mapping[str, str], files: Files
) -> Source | None:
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


def _read(weight: Source, wants_bias: bool, may_be_scaled: bool, files: Files) -> _Head:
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


def with_head(sources: Sources, files: Files) -> Sources:
    """With the bias, the scale and the notes that belong to its class matrix, unless typed."""
    if sources.has_read_head or not (weight := sources.dot or sources.cosine):
        return sources
    is_dot, is_unscaled = bool(sources.dot), sources.scale is None
    has_bias = is_dot and not sources.no_bias
    head = _read(weight, has_bias and not sources.bias, is_dot and is_unscaled, files)
    found = {"dot" if is_dot else "cosine": head.weight, "bias": sources.bias or head.bias}
    if sources.against_dot:
        other = _read(sources.against_dot, has_bias and not sources.against_bias, False, files)
        found |= {"against_dot": other.weight, "against_bias": sources.against_bias or other.bias}
        ours, theirs = (each.notes and each.notes.classes for each in (head, other))
        if ours and theirs and ours != theirs:
            raise MepError(f"{other.weight.path}: has other classes. Give two forms of one head.")
    notes = replace(head.notes, classes=None) if head.notes and sources.class_ids else head.notes
    scale = notes.scale if notes and is_unscaled and is_dot else sources.scale
    return replace(sources.with_sides(found), head=notes, scale=scale, has_read_head=True)


def with_columns_of_head(sources: Sources, files: Files) -> Sources:
    first = sources.first
    if first.name or not sources.head:
        return sources
    return replace(sources, first=replace(first, name=_columns_of(sources.head, files[first.path])))


def check_scale(scale: float | None, option: str) -> None:
    if scale is not None and not 0 < scale < math.inf:
        raise MepError(f"{option} is {scale}. Give a finite number above 0.")
