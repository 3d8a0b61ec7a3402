import numpy as np
import pytest

from mep_cli.checks.gaps import LADDER, Gaps

SHARES = [0, 0.01, 0.5, 0.99, 1]


@pytest.mark.parametrize(("count", "tolerance"), [(1, 0), (10, 1e-12), (2_500_000, 1.3e-4)])
def test_against_numpy(count, tolerance):
    values = np.random.default_rng(0).standard_cauchy(count) - 3
    gaps = Gaps(LADDER)
    for piece in np.array_split(values, 7):
        part = Gaps(LADDER)
        part.add(piece, np.zeros_like(piece))
        gaps.merge(part)
    np.testing.assert_allclose(gaps.quantiles(SHARES), np.quantile(values, SHARES), rtol=tolerance)
    assert [gaps.rows_meeting(m) for m in gaps.sweep()] == [
        (values >= m).sum() for m in gaps.sweep()
    ]
    edges, counts = gaps.histogram(20)
    assert counts.sum() == count and len(counts) <= 24
    np.testing.assert_allclose(counts, np.histogram(values, edges)[0], rtol=0.02)


def test_infinite_gaps():
    gaps = Gaps(LADDER)
    gaps.add(np.array([1, np.inf, np.inf]), np.zeros(3))
    assert gaps.quantiles([0, 0.5, 1]) == [1, np.inf, np.inf]
    assert gaps.histogram(20)[1].sum() == 3
