"""What the trials in this folder share: means with their standard errors, tables and plots."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike


def mean_and_error(by_seed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The first axis has one value for each seed."""
    values = np.asarray(by_seed)
    return values.mean(axis=0), values.std(axis=0, ddof=1) / np.sqrt(len(values))


def cell(by_seed: ArrayLike, digits: int = 1) -> str:
    mean, error = mean_and_error(by_seed)
    return f"{mean:.{digits}f} ± {error:.{digits}f}"


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """In Markdown."""
    print("\n| " + " | ".join(header) + " |")
    print("|---" * len(header) + "|")
    for line in lines:
        print("| " + " | ".join(map(str, line)) + " |", flush=True)


def panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes
