"""A TREC run has ranks beside its scores. Where targets replace those, it gets new ranks."""

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.rows.chunk import Batch
from mep_cli.rules.dtypes import FLOAT64, cast
from mep_cli.views.view import Unfolding, View


class RunRanks(View):
    says = "The lines are a TREC run"

    def __init__(self, sign: int) -> None:
        """The best score is the highest once it is multiplied with the `sign`."""
        self._sign = sign

    def unfold(self, batch: Batch, out: Unfolding) -> Unfolding:
        """They count from 1. Targets that tie keep the order of their scores."""
        main, rows = out.results[0], batch.rows
        if not (main.replaces and main.is_like_origin and out.carried):
            return out
        targets = cast(lists.to_numpy(lists.leaves_of(out.columns[0]), main.dtype), FLOAT64)
        owners, ranks = rows.owners(), np.empty(len(targets), np.int64)
        order = np.lexsort((-self._sign * rows.values, -self._sign * targets, owners))
        ranks[order] = 1 + np.arange(len(ranks)) - lists.offsets_of(rows.lengths)[owners]
        carried, start = [], 0
        for part in out.carried:
            cells = lists.from_numpy(ranks[start : start + len(part)]).cast(pa.large_string())
            carried.append(part.set_column(part.schema.get_field_index("rank"), "rank", cells))
            start += len(part)
        return out._replace(carried=carried)
