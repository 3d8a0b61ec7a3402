"""Trains a small MLP on scikit-learn's digits with four losses, then students of a weak teacher.

    pip install '.[examples]'
    python docs/examples/digits.py

It prints the tables of docs/results/digits.md.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from reporting import cell, print_table
from sklearn.datasets import load_digits

import mep_cli

MARGIN = 1.0
SIZES = (64, 64, 10)
TRAINING_IMAGES = 1200
TEACHER_IMAGES = 150
CORRECTIONS = (1, 4, 16)  # Each is tried as a margin, and as a constant to add to the true logit.

Layers = list[tuple[jax.Array, jax.Array]]
Loss = Callable[[jax.Array, jax.Array], jax.Array]

LOSSES: dict[str, Loss] = {
    "MEP L2": lambda logits, y: mep_cli.loss(logits, labels=y, margin=MARGIN),
    "MEP L1": lambda logits, y: mep_cli.loss(logits, labels=y, margin=MARGIN, norm="l1"),
    "cross-entropy": optax.losses.softmax_cross_entropy_with_integer_labels,
    "hinge": optax.losses.multiclass_hinge_loss,
}


def squared_error(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.losses.l2_loss(logits, targets).sum(axis=-1)


def drifting(logits: jax.Array, y: jax.Array) -> jax.Array:
    """What not to write: the squared error to targets that were projected in L1."""
    targets = mep_cli.project(logits, labels=y, margin=MARGIN, norm="l1")
    return squared_error(logits, jax.lax.stop_gradient(targets))


def forward(layers: Layers, images: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        images = jax.nn.relu(images @ weights + bias)
    return images @ layers[-1][0] + layers[-1][1]


@jax.jit(static_argnames=("loss", "steps"))
def train(
    loss: Loss, steps: int, seed: int, images: np.ndarray, targets: np.ndarray
) -> tuple[Layers, jax.Array]:
    """Full-batch Adam. Returns the layers and the gradient's norm at each step."""
    keys = jax.random.split(jax.random.key(seed), len(SIZES) - 1)
    layers = [
        (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[1]))
        for key, shape in zip(keys, pairwise(SIZES), strict=True)
    ]
    optimiser = optax.adam(3e-3)

    def step(
        state: tuple[Layers, optax.OptState], _: None
    ) -> tuple[tuple[Layers, optax.OptState], jax.Array]:
        layers, moments = state
        gradient = jax.grad(lambda layers: loss(forward(layers, images), targets).mean())(layers)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(layers, updates), moments), optax.tree.norm(gradient)

    (layers, _), norms = jax.lax.scan(step, (layers, optimiser.init(layers)), length=steps)
    return layers, norms


def accuracy(
    layers: Layers, images: np.ndarray, labels: np.ndarray, bits: int | None = None
) -> float:
    """In percent, after rounding each weight matrix to `bits` with one symmetric scale."""
    if bits:
        scales = [jnp.abs(weights).max() / (2 ** (bits - 1) - 1) for weights, _ in layers]
        layers = [
            (jnp.round(w / scale) * scale, b) for (w, b), scale in zip(layers, scales, strict=True)
        ]
    return 100 * float(np.mean(forward(layers, images).argmax(axis=-1) == labels))


def precompute(logits: np.ndarray, labels: np.ndarray, margin: float) -> np.ndarray:
    """The teacher's logits, moved by the command line until the labels lead by the margin."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "logits.npy"), logits)
        np.save(Path(folder, "labels.npy"), labels)
        command = f"project logits.npy --labels labels.npy --margin {margin} -q".split()
        subprocess.run([sys.executable, "-m", "mep_cli", *command], cwd=folder, check=True)
        return np.load(Path(folder, "logits.mep.npy"))


def run_seed(
    seed: int, steps: int
) -> tuple[dict[str, list[float]], dict[str, np.ndarray], dict[str, list[float]]]:
    """For one split: each loss's accuracies, its gradient norms, and the students' accuracies."""
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    seen, held_out = np.split(rng.permutation(len(labels)), [TRAINING_IMAGES])
    x, y = np.float32(images[seen] / 16), labels[seen]
    test = np.float32(images[held_out] / 16), labels[held_out]

    accuracies, norms = {}, {}
    for name, loss in (LOSSES | {"squared error to L1 targets": drifting}).items():
        layers, history = train(loss, steps, seed, x, y)
        accuracies[name] = [accuracy(layers, *test, bits) for bits in (None, 4)]
        norms[name] = np.asarray(history)

    def distil(teacher: Layers, labels: np.ndarray) -> dict[str, float]:
        logits = np.asarray(forward(teacher, x))
        targets = {"student of its logits": logits}
        for size in CORRECTIONS:
            targets[f"student of their projection, margin {size}"] = precompute(
                logits, labels, size
            )
            is_true = np.eye(SIZES[-1], dtype=np.float32)[labels]
            targets[f"student of them, plus {size} for the label"] = logits + size * is_true
        students = {name: train(squared_error, steps, seed, x, t)[0] for name, t in targets.items()}
        models = {"the teacher": teacher} | students
        return {name: accuracy(layers, *test) for name, layers in models.items()}

    cross_entropy = LOSSES["cross-entropy"]
    noisy = np.where(rng.random(len(y)) < 0.1, (y + rng.integers(1, 10, len(y))) % 10, y)
    weak = train(cross_entropy, 100, seed, x[:TEACHER_IMAGES], y[:TEACHER_IMAGES])[0]
    stopped_early = train(cross_entropy, 100, seed, x, noisy)[0]
    of_weak, of_noisy = distil(weak, y), distil(stopped_early, noisy)
    students = {name: [of_weak[name], of_noisy[name]] for name in of_weak}
    return accuracies, norms, students


def first_zero(norms: np.ndarray) -> str:
    steps = [int(np.argmax(run == 0)) for run in norms if (run == 0).any()]
    return f"{np.median(steps):.0f} ({len(steps)} of {len(norms)} seeds)" if steps else "never"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    runs = [run_seed(seed, options.steps) for seed in range(options.seeds)]
    accuracies, norms, students = (
        {name: np.array([run[name] for run in part]) for name in part[0]}
        for part in zip(*runs, strict=True)
    )
    print_table(
        ["Loss", "Accuracy, %", "With 4-bit weights", "Step of the first zero gradient (median)"],
        (
            [name, *map(cell, found.T), first_zero(norms[name])]
            for name, found in accuracies.items()
        ),
    )
    print_table(
        ["Model", "Weak teacher, right labels", "Good teacher, 10% wrong labels"],
        ([name, *map(cell, found.T)] for name, found in students.items()),
    )


if __name__ == "__main__":
    main()
