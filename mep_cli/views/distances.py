"""`--lower-is-better`: distances are solved with the other sign, in which higher is better."""

import numpy as np

from mep_cli.rows.chunk import Chunk, Cut
from mep_cli.rules.dtypes import negated
from mep_cli.rules.movement import Movement
from mep_cli.views.view import View

_NEGATED = ("targets", "against", "label_scores", "sparse_targets")


class Distances(View):
    says = "Lower scores are better"

    def __init__(self, are_products: bool) -> None:
        """Products have the other sign already, since shortlists are made before chunks are."""
        self._are_products = are_products

    @property
    def noted(self) -> dict[str, str]:
        return {"mep.better": "lower"}

    def movement(self, asked: Movement) -> Movement:
        return Movement(asked.move, 0.0 - asked.high, 0.0 - asked.low)

    def fold_chunk(self, chunk: Chunk, cut: Cut) -> Chunk:
        new = {use: negated(own) for use in _NEGATED if (own := getattr(chunk, use)) is not None}
        if chunk.levels is not None:
            new["levels"] = negated(chunk.levels[:, ::-1].copy())
        if not self._are_products:
            new["stored"] = new["ranks"] = negated(chunk.ranks)
        return chunk.with_arrays(new)

    @np.errstate(all="ignore")
    def unfold_chunk(self, results: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
        """What has moved to zero is +0, as it is if higher is better."""
        results = results[:, ::-1].copy() if scores is None else results
        moved_to_zero = (results == 0) & (True if scores is None else scores != 0)
        return np.where(moved_to_zero, np.zeros((), results.dtype), negated(results))
