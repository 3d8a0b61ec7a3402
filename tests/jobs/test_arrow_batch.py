import pickle
import subprocess
import sys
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


FORKING = """
import multiprocessing, sys
import numpy as np, pyarrow as pa
from mep_cli import MepError, project_batch
from mep_cli.kernels.native import loader

if sys.argv[1] == "portable":
    loader._find = lambda: None

def work(rows):
    scores = pa.FixedSizeListArray.from_arrays(np.tile(np.float32([2, 3]), rows), 2)
    batch = pa.record_batch({"x": scores, "y": np.zeros(rows, int)})
    try:
        return project_batch(batch, "x", labels="y", margin=1)["x"][-1].as_py()
    except MepError as error:
        return str(error)

def in_children():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(work, [300_000] * 2).get(120)[-1]

for result in (in_children(), work(300_000), in_children(), "jax" in sys.modules):
    print(result)
"""


def forking(kernel, folder):
    """What a child gets before the parent has projected, the parent, and a child after that."""
    command = [sys.executable, "-c", FORKING, kernel]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_works_after_a_fork_and_loads_no_jax(tmp_path):
    assert forking("native", tmp_path) == ["[3.0, 2.0]"] * 3 + ["False"]


def test_without_the_native_kernel_a_forked_child_is_told_to_spawn(tmp_path):
    before, parent, after, _ = forking("portable", tmp_path)
    assert before == parent == "[3.0, 2.0]" and '"spawn"' in after
