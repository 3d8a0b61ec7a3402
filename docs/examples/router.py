"""Does a margin keep a mixture-of-experts router from changing its choice in a low precision?

    pip install '.[examples]'
    python docs/examples/router.py

It prints the tables of docs/results/low-precision.md and saves router.png in the current folder.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from reporting import cell, mean_and_error, panels, print_table

import mep_cli

WINDOW, WIDTH, LAYERS, CHARACTERS = 8, 64, 3, 128
EXPERTS, EXPERT_WIDTH, CHOSEN = 16, 16, 2
BATCH, TEST_TOKENS = 256, 20_000
BALANCE_WEIGHT = 0.01
PRECISIONS = ("bfloat16", "float8")

Model = dict[str, jax.Array]


def mep(logits: jax.Array, margin: jax.Array) -> jax.Array:
    return mep_cli.loss(logits, top=CHOSEN, margin=margin)


def hinge(logits: jax.Array, margin: jax.Array) -> jax.Array:
    """On the lead of the last expert that is chosen over the first that is not."""
    chosen = chosen_by(logits)
    lowest = logits.min(axis=-1, where=chosen, initial=jnp.inf)
    return jax.nn.relu(margin - lowest + logits.max(axis=-1, where=~chosen, initial=-jnp.inf))


class Recipe(NamedTuple):
    loss: str
    margin: float
    weight: float


LOSSES = {"MEP": mep, "hinge": hinge}
# Each loss gets every margin at two weights. A hinge's gradient does not shrink, so its are lower.
WEIGHTS = {"MEP": (1.0, 4.0), "hinge": (0.05, 0.2)}
MARGINS = (0.1, 0.25, 0.5)
NO_MARGIN = Recipe("hinge", 0.0, 0.0)


def read_characters(paths: list[Path]) -> np.ndarray:
    """Indentation is dropped, or one window of spaces alone would be a tenth of all the tokens."""
    words = [word for path in paths for word in path.read_bytes().split()]
    return np.frombuffer(b" ".join(words), np.uint8) % CHARACTERS


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """The source of Python's standard library. Every tenth module is held out for the test."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out = paths[::10]
    return read_characters([p for p in paths if p not in held_out]), read_characters(held_out)


def draw(key: jax.Array, text: Any, count: int) -> tuple[jax.Array, jax.Array]:
    """Windows of characters, and the character that follows each."""
    starts = jax.random.randint(key, (count, 1), 0, len(text) - WINDOW)
    characters = text[starts + jnp.arange(WINDOW + 1)].astype(jnp.int32)
    return characters[:, :-1], characters[:, -1]


def new_model(key: jax.Array) -> Model:
    shapes_and_inputs = {
        "embedding": ((WINDOW, CHARACTERS, WIDTH), WINDOW),
        "router": ((LAYERS, WIDTH, EXPERTS), WIDTH),
        "up": ((LAYERS, WIDTH, EXPERTS * EXPERT_WIDTH), WIDTH),
        "down": ((LAYERS, EXPERTS * EXPERT_WIDTH, WIDTH), EXPERT_WIDTH),
        "head": ((WIDTH, CHARACTERS), WIDTH),
    }
    return {
        name: jax.random.normal(jax.random.fold_in(key, place), shape) / np.sqrt(inputs)
        for place, (name, (shape, inputs)) in enumerate(shapes_and_inputs.items())
    }


def rounded(values: jax.Array, precision: str | None) -> jax.Array:
    if precision is None:
        return values
    if precision == "bfloat16":  # Under jit, XLA may drop a cast to bfloat16 and back.
        return jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    # float8 has a narrow range, so the tensor is scaled to fill it.
    scale = jnp.abs(values).max() / float(jnp.finfo(jnp.float8_e4m3fn).max)
    return (values / scale).astype(jnp.float8_e4m3fn).astype(values.dtype) * scale


def normalised(states: jax.Array) -> jax.Array:
    return states * jax.lax.rsqrt((states**2).mean(axis=-1, keepdims=True) + 1e-6)


def chosen_by(routers: jax.Array) -> jax.Array:
    places = jax.lax.top_k(routers.reshape(-1, EXPERTS), CHOSEN)[1]
    return (places[:, :, None] == jnp.arange(EXPERTS)).any(axis=1).reshape(routers.shape)


@jax.jit(static_argnames="precision")
def forward(
    model: Model, windows: jax.Array, precision: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """The logits of the next character, and the routers' logits as (layers, tokens, experts)."""
    states, routers = model["embedding"][jnp.arange(WINDOW), windows].sum(axis=1), []
    for router, up, down in zip(model["router"], model["up"], model["down"], strict=True):
        inputs = rounded(normalised(states), precision)
        routers.append(inputs @ router)
        gates = jax.nn.softmax(routers[-1], where=chosen_by(routers[-1]))
        # At this size it is quickest to run every expert, and to weigh most of them by zero.
        hidden = rounded(jax.nn.relu(inputs @ rounded(up, precision)), precision)
        states += (hidden * gates.repeat(EXPERT_WIDTH, axis=-1)) @ rounded(down, precision)
    return normalised(states) @ model["head"], jnp.stack(routers)


def spread_of(routers: jax.Array) -> jax.Array:
    """A margin is measured in this, or a router could meet any margin by scaling its logits."""
    return routers.std(axis=-1).mean(axis=-1)[:, None, None]


def prediction_loss(logits: jax.Array, following: jax.Array) -> jax.Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, following).mean()


def balance_loss(routers: jax.Array) -> jax.Array:
    load = chosen_by(routers).mean(axis=1) / CHOSEN
    return EXPERTS * (load * jax.nn.softmax(routers).mean(axis=1)).sum()


@jax.jit(static_argnames=("added_loss", "steps"))
def train(
    added_loss: Callable[[jax.Array, jax.Array], jax.Array],
    margin: jax.Array,
    weight: jax.Array,
    seed: int,
    steps: int,
    text: np.ndarray,
) -> Model:
    def objective(model: Model, key: jax.Array) -> jax.Array:
        windows, following = draw(key, text, BATCH)
        logits, routers = forward(model, windows)
        return (
            prediction_loss(logits, following)
            + BALANCE_WEIGHT * balance_loss(routers)
            + weight * added_loss(routers / spread_of(routers), margin).mean()
        )

    def step(state: tuple[Model, Any], key: jax.Array) -> tuple[tuple[Model, Any], None]:
        model, moments = state
        updates, moments = optimiser.update(jax.grad(objective)(model, key), moments)
        return (optax.apply_updates(model, updates), moments), None

    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    for_model, for_batches = jax.random.split(jax.random.key(seed))
    model = new_model(for_model)
    state = model, optimiser.init(model)
    return jax.lax.scan(step, state, jax.random.split(for_batches, steps))[0][0]


def measure(model: Model, windows: jax.Array, following: jax.Array) -> dict[str, float]:
    """A token flips if any layer sends it to other experts than it does in float32."""
    logits, routers = forward(model, windows)
    chosen = chosen_by(routers)
    found = {
        "loss": prediction_loss(logits, following),
        "busiest": (chosen.mean(axis=1).max(axis=-1) * EXPERTS / CHOSEN).mean(),
    }
    for precision in PRECISIONS:
        logits, routers = forward(model, windows, precision)
        found[precision] = 100 * (chosen_by(routers) != chosen).any(axis=(0, 2)).mean()
        found[f"loss in {precision}"] = prediction_loss(logits, following)
    return {name: float(value) for name, value in found.items()}


def gaps_lost(model: Model, windows: jax.Array, precision: str) -> dict[str, float]:
    """Asks `mep stats` how much of its lead a router's choice loses in that precision."""
    exact, coarse = (forward(model, windows, each)[1] for each in (None, precision))
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "float32.npy"), exact / spread_of(exact))
        np.save(Path(folder, "low.npy"), coarse / spread_of(exact))
        command = f"stats float32.npy --top {CHOSEN} --against low.npy --json".split()
        report = subprocess.check_output([sys.executable, "-m", "mep_cli", *command], cwd=folder)
    return json.loads(report)["gap_lost"]


Results = dict[Recipe, dict[str, list[float]]]  # Each measure has a value for each seed.


def print_results(results: Results) -> None:
    digits = {"bfloat16": 2, "float8": 1, "loss": 3, "loss in float8": 3, "busiest": 2}
    titles = "Flips in bfloat16, %", "Flips in float8, %", "Test loss", "Test loss in float8"
    print_table(
        ["Added loss", "Margin", "Weight", *titles, "Busiest expert"],
        (
            [
                *(recipe if recipe != NO_MARGIN else ("none", "", "")),
                *(cell(found[name], places) for name, places in digits.items()),
            ]
            for recipe, found in results.items()
        ),
    )


def plot(results: Results, path: str) -> None:
    figure, both = panels(2)
    costs = {"loss": "test loss", "busiest": "busiest expert's load, over an even share"}
    for axes, (cost, title) in zip(both, costs.items(), strict=True):
        for loss, colour in {"none": "0.3", "MEP": "#2a6f97", "hinge": "#d1603d"}.items():
            recipes = [r for r in results if ("none" if r == NO_MARGIN else r.loss) == loss]
            (x, x_error), (y, y_error) = (
                mean_and_error(np.transpose([results[recipe][name] for recipe in recipes]))
                for name in (cost, "float8")
            )
            axes.errorbar(x, y, y_error, x_error, "o", color=colour, elinewidth=0.7, label=loss)
        axes.set(xlabel=title, ylabel="tokens that flip in float8, %", ylim=(0, None))
    both[0].legend(title="added loss", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--margins", type=float, nargs="+", default=MARGINS)
    options = parser.parse_args()
    text, held_out = load_text()
    windows, following = draw(jax.random.key(0), jnp.asarray(held_out), TEST_TOKENS)

    def models_of(recipe: Recipe) -> list[Model]:
        arguments = LOSSES[recipe.loss], recipe.margin, recipe.weight
        return [train(*arguments, seed, options.steps, text) for seed in range(options.seeds)]

    recipes = [NO_MARGIN]
    for loss, weights in WEIGHTS.items():
        recipes += [Recipe(loss, *pair) for pair in product(options.margins, weights)]
    with ThreadPoolExecutor(2) as pool:  # One model is too small to keep two cores busy.
        trained = pool.map(lambda recipe: jax.block_until_ready(models_of(recipe)), recipes)
        models = dict(zip(recipes, trained, strict=True))

    quantiles = ["median", "95%", "99%", "max"]
    lost = {name: gaps_lost(models[NO_MARGIN][0], windows, name) for name in PRECISIONS}
    print_table(
        ["Gap lost in", *quantiles],
        ([name, *(f"{found[q]:.2g}" for q in quantiles)] for name, found in lost.items()),
    )
    results: Results = {}
    for recipe, by_seed in models.items():
        runs = [measure(model, windows, following) for model in by_seed]
        results[recipe] = {name: [run[name] for run in runs] for name in runs[0]}
    print_results(results)
    plot(results, "router.png")


if __name__ == "__main__":
    main()
