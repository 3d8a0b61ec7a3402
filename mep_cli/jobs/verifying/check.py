"""What `verify` was asked to check, completed from what the file says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mep_cli.formats.interface import Array
from mep_cli.rules.dtypes import FLOAT_NAMES
from mep_cli.rules.errors import MepError
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.rows import Norm, check_choice, check_norm


@dataclass(frozen=True, kw_only=True)
class Check:
    """None is what was not given."""

    margin: float | None = None
    norm: Norm | None = None
    dtype: str | None = None
    move: Move | None = None
    bounds: tuple[float, float] | None = None
    levels: bool | None = None
    sparse: int | None = None
    keep_invalid: bool = False

    @property
    def movement(self) -> Movement:
        return Movement.of(self.move or "both", self.bounds)


def _stated(metadata: Mapping[str, str], array: Array) -> dict[str, Any]:
    stated: dict[str, Any] = {key: metadata.get(f"mep.{key}") for key in ("norm", "dtype", "move")}
    if "mep.margin" in metadata:
        stated["margin"] = float(metadata["mep.margin"])
    if "mep.bounds" in metadata:
        stated["bounds"] = tuple(map(float, metadata["mep.bounds"].split()))
    stated["levels"] = metadata.get("mep.content") == "levels" and array.shape[-1:] == (2,)
    check_norm(stated["norm"] or "l2")
    check_choice("dtype", stated["dtype"] or "float32", FLOAT_NAMES)
    return stated


def completed(check: Check, array: Array, has_row_margins: bool) -> Check:
    """With what `project` noted in the array's file, unless that was about another array."""
    metadata = array.file.metadata
    if metadata.get("mep.name", "") in ("", *array.keys):
        try:
            stated = _stated(metadata, array)
        except ValueError as error:
            raise MepError(
                f"{array.name}: its mep.* metadata is damaged ({error}). Project it again."
            ) from None
        check = replace(check, **{k: v for k, v in stated.items() if getattr(check, k) is None})
    if has_row_margins:
        return replace(check, margin=None)
    if check.margin is None:
        raise MepError(
            f"{array.name}: does not say what margin it was projected to. Give --margin or "
            "--row-margins."
        )
    return check
