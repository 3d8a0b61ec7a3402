"""How well and how fast does `linear_loss` train embeddings, against the usual heads?

    pip install '.[examples]'
    python docs/examples/retrieval.py

It prints the tables of docs/results/retrieval.md and saves retrieval.png in the current folder.
"""

import argparse
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from glyphs import CHINESE_FONTS, SIZE, draw_letters
from reporting import cell, mean_and_error, panels, print_table

import mep_cli

HIDDEN, WIDTH, BATCH, EPOCHS = 256, 64, 256, 5
SAMPLED_SHARE, LEARNING_RATE = 0.1, 3e-2

Model = dict[str, jax.Array]
Setting = dict[str, float]


def softmax(
    embeddings: jax.Array, centres: jax.Array, labels: jax.Array, scale: Any, margin: Any = None
) -> jax.Array:
    """With a margin it is AM-Softmax."""
    cosines = embeddings @ centres.T
    if margin is not None:
        cosines -= margin * jax.nn.one_hot(labels, len(centres))
    return optax.losses.softmax_cross_entropy_with_integer_labels(scale * cosines, labels)


def mep(embeddings: jax.Array, centres: jax.Array, labels: jax.Array, margin: Any) -> jax.Array:
    return mep_cli.linear_loss(embeddings, centres, labels=labels, margin=margin)


class Head(NamedTuple):
    loss: Callable[..., jax.Array]
    samples_classes: bool


HEADS = {
    "softmax": Head(softmax, False),
    "AM-Softmax": Head(softmax, False),
    "AM-Softmax, sampled": Head(softmax, True),
    "MEP": Head(mep, False),
    "MEP, sampled": Head(mep, True),
}
# Each head is tried with four settings, and keeps the best.
_AM_SETTINGS = [{"scale": s, "margin": m} for s in (6.0, 12.0) for m in (0.2, 0.4)]
_MEP_SETTINGS = [{"margin": margin} for margin in (0.5, 2.0, 8.0, 32.0)]
SETTINGS: dict[str, list[Setting]] = {
    "softmax": [{"scale": scale} for scale in (4.0, 7.0, 12.0, 30.0)],
    "AM-Softmax": _AM_SETTINGS,
    "AM-Softmax, sampled": _AM_SETTINGS,
    "MEP": _MEP_SETTINGS,
    "MEP, sampled": _MEP_SETTINGS,
}


def new_model(key: jax.Array, classes: int) -> Model:
    shapes = {"first": (HIDDEN, SIZE**2), "second": (WIDTH, HIDDEN), "centres": (classes, WIDTH)}
    return {
        name: jax.random.normal(jax.random.fold_in(key, place), shape) / np.sqrt(shape[1])
        for place, (name, shape) in enumerate(shapes.items())
    }


def unit(vectors: jax.Array) -> jax.Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def embed(model: Model, images: jax.Array) -> jax.Array:
    """An MLP whose layers are normalised over the images that it is given."""
    hidden = jax.nn.relu(jax.nn.standardize(images @ model["first"].T, axis=0))
    return unit(jax.nn.standardize(hidden @ model["second"].T, axis=0))


def sample_classes(key: jax.Array, labels: jax.Array, classes: int) -> tuple[jax.Array, jax.Array]:
    """The batch's own classes and others by lot, as in Partial FC; and the labels among those."""
    count = min(classes, max(BATCH, int(SAMPLED_SHARE * classes)))
    kept = jax.lax.top_k(jax.random.uniform(key, classes).at[labels].set(2), count)[1]
    return kept, jnp.zeros(classes, jnp.int32).at[kept].set(jnp.arange(count))[labels]


def losses_of(
    head: Head, setting: Setting, model: Model, images: jax.Array, batch: jax.Array, key: jax.Array
) -> jax.Array:
    """`batch` lists images by their place among all."""
    classes, fonts, _ = images.shape
    labels, centres = batch // fonts, model["centres"]
    embeddings = embed(model, images[labels, batch % fonts])
    if head.samples_classes:
        kept, labels = sample_classes(key, labels, classes)
        centres = centres[kept]
    return head.loss(embeddings, unit(centres), labels, **setting)


def optimiser_for(images: Any) -> optax.GradientTransformation:
    steps = EPOCHS * (images.shape[0] * images.shape[1] // BATCH)
    return optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, steps))


def run_epoch(
    head: Head, state: Any, setting: Setting, images: jax.Array, order: jax.Array, key: jax.Array
) -> Any:
    """`order` has a row for each batch."""

    def objective(model: Model, batch: jax.Array, key: jax.Array) -> jax.Array:
        return losses_of(head, setting, model, images, batch, key).mean()

    def step(state: Any, batch_and_key: Any) -> tuple[Any, None]:
        model, moments = state
        gradient = jax.grad(objective)(model, *batch_and_key)
        updates, moments = optimiser_for(images).update(gradient, moments)
        return (optax.apply_updates(model, updates), moments), None

    return jax.lax.scan(step, state, (order, jax.random.split(key, len(order))))[0]


@cache
def jitted_epoch(head: Head) -> Any:
    return jax.jit(partial(run_epoch, head))


def train(head: Head, setting: Setting, seed: int, images: jax.Array) -> list[tuple[Model, float]]:
    """The model after each epoch, and the seconds of training so far. Compiling is left out."""
    key, rng = jax.random.key(seed), np.random.default_rng(seed)
    model = new_model(key, len(images))
    state, count = (model, optimiser_for(images).init(model)), images.shape[0] * images.shape[1]
    history, seconds = [], 0.0
    for key_of_epoch in jax.random.split(jax.random.fold_in(key, 99), EPOCHS):
        order = rng.permutation(count)[: count - count % BATCH].reshape(-1, BATCH)
        arguments = state, setting, images, order, key_of_epoch
        compiled = jitted_epoch(head).lower(*arguments).compile()
        start = time.perf_counter()
        state = jax.block_until_ready(compiled(*arguments))
        seconds += time.perf_counter() - start
        history.append((state[0], seconds))
    return history


@jax.jit
def recall(model: Model, images: jax.Array) -> jax.Array:
    """How often, in percent, a letter is nearest to itself among the letters of another font."""
    letters, fonts, _ = images.shape
    by_font = embed(model, images.reshape(letters * fonts, -1)).reshape(letters, fonts, -1)
    by_font = by_font.swapaxes(0, 1)

    def hits(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        queries, gallery = pair
        return (queries @ gallery.T).argmax(axis=1) == jnp.arange(letters)

    return 100 * jax.lax.map(hits, (by_font, jnp.roll(by_font, 1, axis=0))).mean()


@jax.jit(static_argnames="head")
def classes_with_a_gradient(head: Head, setting: Setting, model: Model, images: Any) -> jax.Array:
    """From the loss of one image, as the mean over 32 images."""
    key = jax.random.key(0)
    batch = jax.random.randint(key, BATCH, 0, images.shape[0] * images.shape[1])

    def count(row: jax.Array) -> jax.Array:
        gradient = jax.grad(lambda m: losses_of(head, setting, m, images, batch, key)[row])(model)
        return gradient["centres"].any(axis=1).sum()

    return jax.lax.map(count, jnp.arange(32)).mean()


def name_of(setting: Setting) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in setting.items())


def tune(images: jax.Array, held_out: jax.Array) -> dict[str, Setting]:
    """With a seed and with letters that the results do not use."""
    best, lines = {}, []
    for name, settings in SETTINGS.items():
        models = (train(HEADS[name], setting, 1000, images)[-1][0] for setting in settings)
        recalls = [float(recall(model, held_out)) for model in models]
        best[name] = settings[int(np.argmax(recalls))]
        tried = (f"{name_of(s)}: {r:.1f}" for s, r in zip(settings, recalls, strict=True))
        lines.append([name, *tried])
    print_table(["Head", "Setting: recall@1, %", "", "", ""], lines)
    return best


def plot(curves: dict[str, np.ndarray], path: str) -> None:
    figure, (axes,) = panels(1)
    colours = ["0.4", "#d1603d", "#d1603d", "#2a6f97", "#2a6f97"]
    for (name, curve), colour in zip(curves.items(), colours, strict=True):
        mean, error = mean_and_error(curve)
        style = "o--" if HEADS[name].samples_classes else "o-"
        axes.errorbar(*mean.T, *error.T[::-1], style, color=colour, elinewidth=0.7, label=name)
    axes.set(xlabel="seconds of training; a dot is an epoch", xlim=(0, None))
    axes.set(ylabel="recall@1 on unseen characters, %")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--classes", type=int, default=6000)
    parser.add_argument("--fonts", type=Path, nargs="+", default=CHINESE_FONTS)
    options = parser.parse_args()
    classes, unseen = options.classes, options.classes // 2
    letters = jnp.asarray(draw_letters(options.fonts, classes + 2 * unseen))
    images, for_tuning, for_testing = jnp.split(letters, [classes, classes + unseen])

    best = tune(images, for_tuning)
    runs: dict[str, list[Any]] = {name: [] for name in HEADS}
    touched: dict[str, list[Any]] = {name: [] for name in HEADS}
    for seed in range(options.seeds):  # The heads take turns, since a machine's speed drifts.
        for name, head in HEADS.items():
            history = train(head, best[name], seed, images)
            runs[name].append([(seconds, recall(model, for_testing)) for model, seconds in history])
            touched[name].append(classes_with_a_gradient(head, best[name], history[-1][0], images))
    curves = {name: np.array(by_seed) for name, by_seed in runs.items()}
    print_table(
        ["Head", "Setting", "Recall@1, %", "Seconds of training", "Classes with a gradient"],
        (
            [
                name,
                name_of(best[name]),
                cell(curve[:, -1, 1]),
                cell(curve[:, -1, 0]),
                f"{np.mean(touched[name]):,.0f}",
            ]
            for name, curve in curves.items()
        ),
    )
    plot(curves, "retrieval.png")


if __name__ == "__main__":
    main()
