"""Any format with any other."""

from itertools import product

import numpy as np
import pytest
from support.cases import digits_like, expected
from support.files import READERS, WRITERS
from support.oracles import assert_same_bits


@pytest.mark.parametrize("scores", WRITERS)
def test_scores_go_with_every_mask_and_every_output(scores, mep, sample):
    WRITERS[scores](f"in.{scores}", sample.scores)
    for other in WRITERS:
        WRITERS[other](f"mask.{other}", sample.mask)
        shared = f"--mask mask.{other} --margin 0.3"
        mep(f"project in.{scores} {shared} -o out.{other} --chunk-rows 5")
        assert_same_bits(READERS[other](f"out.{other}"), sample.targets)
        assert mep(f"verify out.{other} --scores in.{scores} {shared} --json").json["rows"] == 12
    mep(f"project in.{scores} --labels y.npy --margin 0.3")
    assert_same_bits(READERS[scores](f"in.mep.{scores}"), sample.targets)


@pytest.mark.parametrize("kind", WRITERS)
def test_leading_axes_survive_every_format(kind, mep, sample):
    np.save("s.npy", sample.scores.reshape(2, 2, 3, 5))
    np.save("y.npy", sample.labels.reshape(2, 2, 3))
    mep(f"project s.npy --labels y.npy --margin 0.3 -o out.{kind} --chunk-rows 4")
    mep(f"project out.{kind} --labels y.npy --margin 0.3 -o back.npy")
    assert_same_bits(np.load("back.npy"), sample.targets.reshape(2, 2, 3, 5))


@pytest.mark.parametrize(
    ("kind", "dtype"), list(product(WRITERS, ["float16", "bfloat16", "float32"]))
)
def test_the_margin_holds_in_what_is_stored(kind, dtype, mep):
    scores, labels, mask = digits_like(200, 4, np.float64)
    np.save("s.npy", scores)
    np.save("y.npy", labels)
    mep(f"project s.npy --labels y.npy --margin 0.3 --dtype {dtype} -o out.{kind}")
    mep(f"verify out.{kind} --labels y.npy --margin 0.3 --scores s.npy --dtype {dtype}")
    stored = READERS[kind](f"out.{kind}")
    stored = stored.view(dtype) if stored.dtype == "V2" else stored
    assert_same_bits(
        stored.astype(np.float64), expected(scores.astype(dtype), mask).astype(np.float64)
    )


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors", "parquet", "feather", "arrows"])
def test_zero_rows_and_one_row(kind, mep, sample):
    np.save("none.npy", sample.scores[:0])
    np.save("y.npy", sample.labels[:0])
    mep(f"project none.npy --labels y.npy --margin 0.3 -o out.{kind}")
    mep(f"project out.{kind} --labels y.npy --margin 0.3 -o back.npy")
    assert np.load("back.npy").shape == (0, 5)
    np.save("one.npy", sample.scores[0])
    np.save("y.npy", sample.labels[0])
    mep(f"project one.npy --labels y.npy --margin 0.3 -o out.{kind}")
    assert_same_bits(READERS[kind](f"out.{kind}").reshape(5), sample.targets[0])
    mep(f"verify out.{kind} --labels y.npy --margin 0.3 --scores one.npy")
