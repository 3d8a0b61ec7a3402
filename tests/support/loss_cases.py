"""Losses and gradients worked out by hand, for JAX and PyTorch alike."""

from math import inf, nan

# name: (scores, options, {norm: (loss, gradient in the scores, gradient in the margin)})
CASES = {
    "one pair": (
        [2, 3, 0],
        {"labels": 0, "margin": 1},
        {"l2": (1, [-1, 1, 0], 1), "l1": (2, [-1, 1, 0], 1)},
    ),
    "tied negatives": (
        [0, 2, 2, -5],
        {"labels": 0, "margin": 1},
        {"l2": (3, [-2, 1, 1, 0], 2), "l1": (3, [-1, 0.5, 0.5, 0], 1)},
    ),
    "tied positives": (
        [0, 0, 2],
        {"mask": [1, 1, 0], "margin": 1},
        {"l2": (3, [-1, -1, 2], 2), "l1": (3, [-0.5, -0.5, 1], 1)},
    ),
    "all equal, and wide": (
        [0] * 4000,
        {"labels": [7, 7, -1], "margin": 1},
        {
            "l2": (3999 / 8000, [1 / 4000] * 7 + [-3999 / 4000] + [1 / 4000] * 3992, 3999 / 4000),
            "l1": (1, [1 / 3999] * 7 + [-1] + [1 / 3999] * 3992, 1),
        },
    ),
    "all the lowest float": (
        [-3.4028234663852886e38] * 3,
        {"labels": 0, "margin": 1},
        {"l2": (1 / 3, [-2 / 3, 1 / 3, 1 / 3], 2 / 3), "l1": (1, [-1, 0.5, 0.5], 1)},
    ),
    "a tie whose ulp is above the margin": (
        [1e12, 1e12, 0],
        {"labels": 0, "margin": 1},
        {"l2": (0.25, [-0.5, 0.5, 0], 0.5), "l1": (1, [-1, 1, 0], 1)},
    ),
    "infinities and padding": (
        [2, 3, -inf, inf, nan],
        {"labels": [0, 3], "where": [1, 1, 1, 1, 0], "margin": 1},
        {"l2": (1, [-1, 1, 0, 0, 0], 1), "l1": (2, [-1, 1, 0, 0, 0], 1)},
    ),
    "exactly at the margin": ([3, 2, 2], {"labels": 0, "margin": 1}, {}),
    "past the margin": ([9, 2, -inf], {"labels": 0, "margin": 1}, {}),
    "no label": ([nan, -inf, inf], {"labels": -100, "margin": 1}, {}),
    "no negative": ([nan, 0, 5], {"mask": [1, 1, 0], "where": [1, 1, 0], "margin": 1}, {}),
}

INVALID = [[nan, 0, 1], [9, nan, 1], [-inf, 0, 1], [0, inf, 1]]  # With label 0.


def wanted(name, norm):
    scores, _, by_norm = CASES[name]
    return by_norm.get(norm, (0, [0] * len(scores), 0))
