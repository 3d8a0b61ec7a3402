"""A head file: safetensors with just `weight` and `bias`, and with the rest in its metadata."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from mep_cli.files.file import File
from mep_cli.rules.cuts import AccuracyCuts, ScoreCuts
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_HEADER_BYTES

# A release that knows no tags would give each row one, so a head of tags has a version of its own.
_OF_CLASSES, _OF_TAGS = "1", "2"


def _is_list_of(value: Any, *kinds: type) -> bool:
    return isinstance(value, list) and any(set(map(type, value)) == {kind} for kind in kinds)


def _is_table(lines: Any, width: int) -> bool:
    return all(len(line) == width and all(map(math.isfinite, line)) for line in lines)


@dataclass(frozen=True)
class HeadNotes:
    """Each field is JSON under the key `mep.NAME`, unless it is None."""

    classes: list[int] | list[str] | None = None  # Without them, labels are positions.
    columns: list[str] | None = None  # If each dimension was a column with a name.
    margin: float | None = None
    penalty: float | None = None
    temperature: float | None = None  # What divides the scores before a softmax.
    scale: float | None = None  # What multiplies the scores, if `repair` was given one.
    class_label: bool | None = None  # Whether the integers of a ClassLabel count the classes.
    accuracy_cuts: AccuracyCuts | None = None
    score_cuts: ScoreCuts | None = None
    tag_odds: float | None = None  # Only of a head of tags: the log odds of one that scores 0.

    @property
    def has_tags(self) -> bool:
        return self.tag_odds is not None

    def without_cuts(self) -> "HeadNotes":
        """They hold only for the scores that `fit` gave."""
        return replace(self, accuracy_cuts=None, score_cuts=None)

    @classmethod
    def of(cls, file: File) -> "HeadNotes | None":
        """None if it is no head file."""
        metadata = file.metadata
        if file.format != "safetensors" or "mep.head" not in metadata:
            return None
        if (version := metadata["mep.head"]) not in (_OF_CLASSES, _OF_TAGS):
            raise MepError(f"{file.name}: is a head of format {version[:20]!r}. Upgrade mep.")
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            notes = cls(*(json.loads(metadata.get(f"mep.{f.name}", "null")) for f in fields(cls)))
            if (
                (notes.classes is None or _is_list_of(notes.classes, int, str))
                and (notes.columns is None or _is_list_of(notes.columns, str))
                and all(0 < n < math.inf for n in (notes.temperature, notes.scale) if n is not None)
                and _is_table(notes.accuracy_cuts or [], 3)
                and _is_table(notes.score_cuts or [], 2)
                and notes.has_tags == (version == _OF_TAGS)
                and math.isfinite(notes.tag_odds or 0)
            ):
                return notes
        raise MepError(f"{file.name}: the metadata of this head is damaged. Fit it again.")

    def metadata(self) -> dict[str, str]:
        """PyTorch's loaders want a `format`."""
        own = {f"mep.{k}": json.dumps(v) for k, v in vars(self).items() if v is not None}
        if len(json.dumps(own)) > MAX_HEADER_BYTES - 2**10:
            raise MepError("the names of the classes take over 16 MB. Use numbers as labels.")
        return {"format": "pt", "mep.head": _OF_TAGS if self.has_tags else _OF_CLASSES, **own}
