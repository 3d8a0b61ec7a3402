"""The native kernel through its plain C entry point."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cases import digits_like, expected, hard_rows, padded_labels
from support.oracles import DTYPES, assert_promises, assert_same_bits, precision, rounded_up

from mep_cli.kernels.native import c_call
from mep_cli.kernels.signature import Request, Rows


def margin_for(dtype):
    return np.array([rounded_up(0.3, dtype)], precision(dtype))


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [9, 300])
def test_keeps_the_promises_with_the_bits_of_the_xla_call(n, dtype, norm):
    scores, mask = hard_rows(n, dtype)
    where = np.random.default_rng(0).random(scores.shape) < 0.9
    wanted = expected(scores, mask, norm=norm, where=where)
    for marks in (np.asfortranarray(mask), padded_labels(mask)):
        rows = Rows(np.asfortranarray(scores), marks, where, margin_for(dtype))
        targets = c_call.solve(rows, Request(norm, targets=True)).targets
        assert_same_bits(targets, wanted)
    assert_promises(scores, targets, mask, 0.3, norm, where)


def test_levels_losses_and_one_mask_for_all():
    scores, mask = np.float32([[2, 3, 0], [2, 3, 0]]), np.array([True, False, False])
    rows = Rows(scores, mask, None, np.float32([[1], [3]]))
    found = c_call.solve(rows, Request("l2", levels=True, losses=True))
    assert found.targets is None
    assert np.hstack([found.floor, found.ceiling, found.loss]).tolist() == [[3, 2, 1], [4, 1, 4]]


def test_any_number_of_threads_and_of_callers():
    scores, _, mask = digits_like(2000, 1000)
    wanted = expected(scores, mask)

    def call(threads):
        rows = Rows(scores, mask, None, margin_for(np.float32))
        return c_call.solve(rows, Request("l2", targets=True), threads).targets

    with ThreadPoolExecutor(4) as pool:
        for targets in pool.map(call, [1, 2, 3, 8, 1000] * 2, timeout=120):
            assert_same_bits(targets, wanted)


@pytest.mark.parametrize("marks", [(3, 4), (2, 5)])
def test_shapes_that_do_not_fit_are_refused(marks):
    rows = Rows(np.zeros((2, 4)), np.zeros(marks, bool), None, np.ones(1))
    with pytest.raises(ValueError, match="cannot take"):
        c_call.solve(rows, Request("l2", targets=True))
