"""The problems of `fit` and `repair` for general solvers, sharing nothing with the package."""

import json

import numpy as np
import safetensors
import scipy.optimize


def clusters(rows=60, classes=4, width=6, noise=1.0, seed=0):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(rows) % classes)
    centres = random.normal(size=(classes, width))
    return (centres[labels] + noise * random.normal(size=(rows, width))).astype("f4"), labels


def with_column(x, mean, deviation, signal=0):
    """One more, which says nothing but for the `signal` that is added to its noise."""
    column = mean + deviation * (signal + np.random.default_rng(1).normal(size=len(x)))
    return np.column_stack([x, column]).astype("f4")


def load_head(path):
    """The weight, the bias or None, and the metadata that is JSON."""
    with safetensors.safe_open(path, "np") as file:
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        notes = {k[4:]: json.loads(v) for k, v in file.metadata().items() if k.startswith("mep.")}
    assert set(arrays) <= {"weight", "bias"}
    return arrays["weight"], arrays.get("bias"), notes


def scores_of(x, weight, bias, *_):
    scores = x.astype(float) @ weight.astype(float).T
    return scores if bias is None else scores + bias.astype(float)


def leads(scores, mask):
    return np.where(mask, scores, np.inf).min(1) - np.where(mask, -np.inf, scores).max(1)


def moves(scores, mask, margin):
    """The L2 projection less the scores, by bisection."""
    raised = np.where(mask, scores, scores + margin)
    low, high = raised.min(1, keepdims=True), raised.max(1, keepdims=True)
    for _ in range(60):
        level = (low + high) / 2
        found = np.where((level > raised) == mask, level - raised, 0)
        is_low = found.sum(1, keepdims=True) < 0
        low, high = np.where(is_low, level, low), np.where(is_low, high, level)
    return found


class Objective:
    """As docs/heads.md states it."""

    def __init__(self, x, mask, penalty, margin=1.0, costs=1.0, scaling="common"):
        variances = x.var(0, dtype=float)
        spreads = (variances / (x != 0).mean(0)) ** 0.5 if scaling == "each" else 1
        self.centre = x.mean(0, dtype=float)
        self.length = spreads * (variances / spreads**2).sum() ** 0.5
        self.x = np.column_stack([(x - self.centre) / self.length, np.full(len(x), 0.3)])
        means = mask.T @ self.x
        self.prior = 2 * margin * means / np.linalg.norm(means, axis=1, keepdims=True)
        self.mask, self.penalty, self.margin = mask, penalty, margin
        self.costs = np.reshape(costs, (-1, 1))

    def with_gradient(self, flat):
        head = flat.reshape(self.prior.shape)
        found, away = moves(self.x @ head.T, self.mask, self.margin), head - self.prior
        value = self.penalty / 2 * (away**2).sum() + (self.costs * found**2).sum() / 2
        return value, (self.penalty * away - (self.costs * found).T @ self.x).ravel()

    def inner(self, weight, bias):
        """A stored head, for the centred and scaled rows."""
        return np.column_stack([weight * self.length, (bias + weight @ self.centre) / 0.3])

    def optimum(self):
        options = {"ftol": 1e-15, "gtol": 1e-9, "maxiter": 5000}
        best = scipy.optimize.minimize(
            self.with_gradient, self.prior.ravel(), jac=True, method="L-BFGS-B", options=options
        )
        return best.fun, best.x.reshape(self.prior.shape)


def nearest_head(old, x, mask, margins):
    """By SLSQP. The last column of `old` is the bias."""
    x, lines, needs = np.column_stack([x, np.ones(len(x))]), [], []
    for row, positives, margin in zip(x, mask, margins, strict=True):
        for positive in np.flatnonzero(positives):
            for negative in np.flatnonzero(~positives):
                line = np.zeros(old.shape)
                line[positive], line[negative] = row, -row
                lines.append(line.ravel())
                needs.append(margin)
    start = old.ravel().astype(float)
    best = scipy.optimize.minimize(
        lambda head: (((head - start) ** 2).sum() / 2, head - start),
        start,
        jac=True,
        method="SLSQP",
        constraints=scipy.optimize.LinearConstraint(np.array(lines), needs),
        options={"ftol": 1e-12, "maxiter": 500},
    )
    assert best.success
    return best.x.reshape(old.shape)
