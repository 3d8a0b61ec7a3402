"""Draws the README's picture of one row: python docs/examples/row.py docs/images/row.png"""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import mep_cli

SCORES = np.float32([0.55, 0.15, 0.95, 0.7, 0.3, 0.45, 0.8, 0.2])
MASK = np.array([1, 0, 1, 0, 0, 1, 0, 0], bool)
MARGIN = 0.3
POSITIVE, NEGATIVE = "#2a6f97", "#d1603d"


def main(path: str) -> None:
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    before, after = figure.subplots(1, 2, sharey=True)
    columns, colours = np.arange(len(SCORES)), np.where(MASK, POSITIVE, NEGATIVE)
    targets = np.asarray(mep_cli.project(SCORES, MASK, margin=MARGIN))
    floor, ceiling = map(float, mep_cli.levels(SCORES, MASK, margin=MARGIN))

    before.bar(columns, SCORES, color=colours)
    after.axhspan(ceiling, floor, color="0.9")
    after.bar(columns, targets, color=colours)
    after.bar(columns, SCORES, fill=False, edgecolor="0.2", linestyle=":")
    for height, text in (
        (floor, "floor"),
        ((floor + ceiling) / 2, f"margin {MARGIN}"),
        (ceiling, "ceiling"),
    ):
        after.text(1.01, height, text, va="center", transform=after.get_yaxis_transform())
    legend = [Patch(color=POSITIVE, label="positive"), Patch(color=NEGATIVE, label="negative")]
    before.legend(handles=legend, frameon=False, ncols=2, loc="upper center")
    for axes, title in ((before, "scores"), (after, "targets (L2)")):
        axes.set(title=title, xticks=[], ylim=(0, 1.2), yticks=[0, 0.5, 1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
