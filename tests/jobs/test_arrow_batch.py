import pickle
import subprocess
import sys
from collections import UserDict
from functools import partial
from itertools import count, pairwise

import jax
import numpy as np
import pyarrow as pa
import pytest
from support.cases import digits_like, expected
from support.jobs import solved
from support.oracles import assert_same_bits

from mep_cli import MepError, project_batch, project_batches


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


def test_every_table_option_is_a_keyword():
    batch = {
        "q": [1, 1, 2, 2],
        "x": [2, 3, 0, 9],
        "id": [5, 6, 5, 6],
        "y": [5, 5, 7, 7],
        "m": [1, 1, 2, 2],
    }
    project = partial(project_batch, dtype="float64", whole=True)
    options = {"by": "q", "ids": "id", "labels": "y", "row_margins": "m", "move": "positives"}
    assert project(batch, "x", **options) == batch | {"x": [4, 3, 11, 9], "id": [5, 6, 7, 6]}
    assert project(batch, "x", by="q", top=1, margin=2, bounds=(0, 5))["x"] == [
        1.5,
        3.5,
        0,
        5,
    ]
    batch = pa.record_batch({"a": [[2.0]], "b": [[3.0, 0.0]]})
    result = project_batch(
        batch, "a,b", positive_columns=["a"], margin=1, levels=True, dtype=np.float16
    )
    assert result["target"].type == pa.list_(pa.float16(), 2) and result["target"].to_pylist() == [
        [3, 2]
    ]
    batch = {"x": [[[2.0, 3.0]] * 2], "y": [[1, 0]], "live": [[1, 1]]}
    assert project(batch, "x", labels="y", shift=1, where="live", margin=1)["x"] == [
        [[3, 2], [2, 3]]
    ]
    with pytest.warns(UserWarning, match="not among the ids"):
        project(
            {"x": [[3.0, 3.0]], "i": [[1, 2]], "y": [9], "s": [0.0]},
            "x",
            ids="i",
            labels="y",
            label_scores="s",
            margin=1,
        )


def test_a_dict_keeps_its_dtype_and_columns_that_arrow_cannot_hold():
    scores, labels, mask = digits_like()
    images = [object()] * 12
    result = project_batch(
        {"image": images, "x": scores, "y": labels}, "x", labels="y", margin=0.3, dtype=scores.dtype
    )
    assert list(result) == ["image", "x", "y"] and result["image"] is images
    assert_same_bits(result["x"], expected(scores, mask))
    ragged = {"x": [scores[0], scores[1, :3]], "y": [0, 0]}
    assert (
        project_batch(ragged, "x", labels="y", margin=0.3, output="z")["z"][0]
        == expected(scores[0], [1, 0, 0, 0, 0]).tolist()
    )


def test_a_lazy_batch_is_projected_in_the_type_that_it_is_stored_in():
    class Lazy(UserDict):
        """What `datasets.map` gives: Python floats on demand, over an Arrow table."""

    scores, labels, mask = digits_like()
    table = pa.table({"x": list(scores), "y": labels})
    batch = Lazy(table.to_pydict())
    batch.pa_table, batch.keys_to_format = table, {"x", "y"}
    call = partial(project_batch, batch, labels="y", margin=0.3)
    assert call("x")["x"] == expected(scores, mask).tolist()
    batch.keys_to_format = set()  # As when the caller has looked at the columns.
    assert call("x")["x"] == expected(scores, mask).tolist()
    with pytest.raises(MepError, match=r'float64 results to float32.*dtype="float32"'):
        call("x", dtype="float64")
    with pytest.raises(MepError, match="to int64"):
        call("x,y", labels=None, top=1)


def test_nested_and_empty_arrays_in_a_dict():
    docs = np.array([{"s": np.float32(2)}, {"s": np.float32(3)}], object)
    result = project_batch({"docs": [docs]}, "docs.s", positive_columns=0, margin=1, dtype="f4")
    assert result == {"docs": [[{"s": 3}, {"s": 2}]]}
    batch = {"pos": np.ones((1, 1)), "neg": np.ones((1, 0))}
    assert project_batch(batch, "pos,neg", positive_columns="pos", margin=1, dtype="f8")[
        "neg"
    ].shape == (1, 0)


def test_a_batch_without_lines_keeps_its_shape():
    options = {"positive_columns": 0, "margin": 1, "dtype": "f8"}
    assert project_batch({"x": np.ones((0, 2, 3))}, "x", **options)["x"].shape == (0, 2, 3)
    batch = pa.record_batch({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 3)))})
    empty, full = project_batches([batch.slice(0, 0), batch], "x", **options)
    assert (len(empty), empty.schema) == (0, full.schema)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one of mask=, labels=, qrels=, positive_columns= and top="),
        ({"labels": 0}, "use positive_columns="),
        ({"labels": "z"}, "It has 'x', 'y'"),
        ({"labels": "y", "margin": "wide"}, "margin= must be a number"),
        ({"labels": "y", "margin": None}, "row_margins="),
        ({"labels": "y"}, "ids="),
        ({"mask": "y"}, "labels="),
        ({"top": 1, "shift": 1}, "shift= goes with labels="),
        ({"top": 1, "dtype": "int8"}, "dtype is 'int8'"),
        ({"top": 1, "output": "y"}, "already has a column"),
        ({"top": 1, "dtype": "float16"}, "float16"),
        ({"positive_columns": 7}, "positive_columns="),
    ],
)
def test_a_wrong_argument_is_named_as_a_keyword(options, words):
    with pytest.raises(MepError) as raised:
        project_batch(pa.table({"x": [[1e6, 1e6]], "y": [5]}), "x", **{"margin": 1} | options)
    assert words in str(raised.value) and "--" not in str(raised.value)


def test_a_dict_does_not_show_its_stored_type():
    """The NumPy format of `datasets` widens float16 to float32, and casts the results back."""
    scores, labels, mask = digits_like(200, dtype=np.float16)
    for column in (scores.astype(np.float32), scores.tolist()):
        call = partial(project_batch, {"x": column, "y": labels}, "x", labels="y", margin=0.3)
        with pytest.raises(MepError, match=r"dtype=.*output="):
            call()
        assert_same_bits(np.float16(call(dtype="float16")["x"]), expected(scores, mask))
        assert len(call(output="t")["t"]) == 200
    typed = {"x": pa.array(list(scores)), "y": labels}
    assert project_batch(typed, "x", labels="y", margin=0.3)["x"].type == typed["x"].type


def test_rows_that_may_go_on_in_the_next_batch():
    lines = pa.table({"q": [1, 1], "x": [2.0, 3.0], "row": [[2.0, 3.0]] * 2, "y": [1, 0]})
    for scores, options, right in [
        ("x", {"by": "q", "positive_columns": 0}, [3, 2]),
        ("row", {"labels": "y", "shift": 1}, [[3, 2], [2, 3]]),
    ]:
        with pytest.raises(MepError, match=r"whole=True.*project_batches"):
            project_batch(lines, scores, margin=1, **options)
        result = project_batch(lines, scores, margin=1, whole=True, **options)
        assert result[scores].to_pylist() == right


@pytest.mark.parametrize("make", [pa.record_batch, pa.table, dict])
@pytest.mark.parametrize("seed", range(3))
def test_batches_are_one_table_however_they_are_cut(make, seed):
    rng = np.random.default_rng(seed)
    keys = np.sort(rng.integers(0, 9, 40))
    scores, labels, _ = digits_like(40, 4, np.float64, seed=seed)
    table = pa.table({"q": keys, "x": scores[:, 0], "row": list(scores), "y": labels})
    cuts = [0, 0, *np.sort(rng.integers(0, 41, 12)), 40, 40]
    parts = [table[a:b] for a, b in pairwise(cuts)]
    schema = {} if make is dict else {"schema": table.schema}
    batches = [make(part.to_pydict(), **schema) for part in parts]
    rows = [scores[keys == key, 0] for key in np.unique(keys)]
    by_key = [z for row in rows for z in solved(row.tolist(), np.arange(len(row)) == 0)]
    shifted = expected(scores, np.arange(4) == np.append(labels[2:], [-1, -1])[:, None], 1)
    for name, options, right in [
        ("x", {"by": "q", "positive_columns": 0}, by_key),
        ("row", {"labels": "y", "shift": 2}, shifted),
    ]:
        results = list(project_batches(iter(batches), name, margin=1, dtype="f8", **options))
        assert list(map(type, results)) == list(map(type, batches))
        columns = [result if make is dict else result.to_pydict() for result in results]
        assert [each["q"] for each in columns] == [part["q"].to_pylist() for part in parts]
        np.testing.assert_allclose([z for each in columns for z in each[name]], right, atol=1e-12)


def test_batches_are_read_as_they_are_needed():
    endless = (pa.table({"q": [key, key], "x": [2.0, 3.0]}) for key in count())
    results = project_batches(endless, "x", by="q", positive_columns=0, margin=1)
    assert next(results).to_pydict() == {"q": [0, 0], "x": [3, 2]}
    assert next(endless)["q"][0].as_py() == 2
    assert list(project_batches([], "x", top=1, margin=1)) == []
    unlike = [pa.table({"x": [[2, 3]]}), pa.table({"x": [[2.5, 3]]})]
    with pytest.raises(MepError, match="same columns and types"):
        list(project_batches(unlike, "x", top=1, margin=1))
    with pytest.raises(TypeError, match="whole"):
        project_batches(unlike, "x", top=1, margin=1, whole=True)


def test_keywords_that_say_what_numbers_mean():
    batch = pa.table({"x": [np.float16([2, 3]).view("u2")], "y": [70], "sign": [-1]})
    call = partial(project_batch, batch, "x", margin=1, integers="float16")
    assert call(labels="y", class_ids=[70, 80])["x"].to_pylist() == [[3, 2]]
    assert call(labels="y", ignore_label=70)["x"].to_pylist() == [[2, 3]]
    with pytest.raises(MepError, match="ignore_label=-1"):
        call(labels="sign")
    with pytest.raises(MepError, match='integers="float16"'):
        call(top=1, integers=None)
    batch = pa.table({"p_1": [2.0], "p_2": [3.0], "y": [1]})
    with pytest.raises(MepError, match='labels_are="names"'):
        project_batch(batch, "p_*", labels="y", margin=1)
    assert (
        project_batch(batch, "p_*", labels="y", margin=1, labels_are="names")["p_1"][0].as_py() == 3
    )
    head = np.int8([[1, 0], [0, 1]])
    with pytest.raises(MepError, match='integers="values"'):
        project_batch(batch, "p_*", dot=head, top=1, margin=3)
    result = project_batch(batch, "p_*", dot=head, top=1, margin=3, integers="values")
    assert result["target"].to_pylist() == [[1, 4]]


FORKING = """
import multiprocessing, sys
import numpy as np, pyarrow as pa
import mep_cli
from mep_cli.kernels.native import loader

if sys.argv[1] == "portable":
    import jax  # That alone starts no thread.
    loader._find = lambda file: None

def work(rows):
    scores = pa.FixedSizeListArray.from_arrays(np.tile(np.float32([2, 3]), rows), 2)
    batch = pa.record_batch({"x": scores, "y": np.zeros(rows, int)})
    try:
        return mep_cli.project_batch(batch, "x", labels="y", margin=1)["x"][-1].as_py()
    except mep_cli.MepError as error:
        return str(error)

def in_children():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(work, [300_000] * 2).get(120)[-1]

print(in_children())
if sys.argv[1] == "portable":
    jax.devices()
    print(in_children())
print(work(300_000), in_children(), "jax" in sys.modules, sep="\\n")
"""


def forking(kernel, folder):
    """What a child gets before the parent has projected, the parent, and a child after that."""
    command = [sys.executable, "-c", FORKING, kernel]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_works_after_a_fork_and_loads_no_jax(tmp_path):
    assert forking("native", tmp_path) == ["[3.0, 2.0]"] * 3 + ["False"]


@pytest.mark.slow
def test_without_the_native_kernel_a_forked_child_is_told_to_spawn(tmp_path):
    before, once_jax_runs, parent, after, _ = forking("portable", tmp_path)
    assert before == parent == "[3.0, 2.0]" and '"spawn"' in after and once_jax_runs == after
