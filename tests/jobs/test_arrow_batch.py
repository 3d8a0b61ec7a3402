import pickle
from functools import partial

import jax
import numpy as np
import pyarrow as pa
import pytest
from support.cases import digits_like, expected

from mep_cli import MepError, project_batch


@pytest.mark.parametrize("make", [pa.record_batch, pa.table])
def test_a_pickled_partial_keeps_the_class_the_columns_and_float64(make):
    scores, labels, mask = digits_like(dtype=np.float64)
    batch = make({"x": list(scores), "y": labels}).slice(3)
    function = pickle.loads(
        pickle.dumps(partial(project_batch, scores="x", labels="y", margin=0.3, output="z"))
    )
    result = function(batch)
    assert type(result) is type(batch) and not jax.config.jax_enable_x64
    assert result.to_pydict() == batch.to_pydict() | {"z": expected(scores, mask)[3:].tolist()}
    assert function(batch.slice(0, 0)).schema == result.schema


def test_invalid_rows():
    batch = pa.record_batch({"x": [[2.0, 3.0], None], "m": [[True, False]] * 2})
    with pytest.raises(MepError, match=r'row 1 is null.*on_invalid="keep"'):
        project_batch(batch, "x", mask="m", margin=1)
    assert project_batch(batch, "x", mask="m", margin=1, on_invalid="keep")["x"].to_pylist() == [
        [3, 2],
        None,
    ]
