"""Draws the chart of docs/performance.md:

mep bench --suite --json | python docs/examples/speed_chart.py docs/images/speed.png
"""

import json
import sys

from matplotlib.figure import Figure

COLOURS = {"clamp": "0.6", "native L2": "#2a6f97", "native L1": "#74b3ce", "NumPy": "#d1603d"}


def main(path: str) -> None:
    results = json.load(sys.stdin)["results"]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(COLOURS.items()):
        times = {r["work"]: r["seconds"] * 1e9 / r["entries"] for r in results if r["name"] == name}
        positions = [i + (place - 1.5) / 5 for i in range(len(times))]
        bars = axes.bar(positions, list(times.values()), 0.19, color=colour, label=name)
        axes.bar_label(
            bars, [f"{t:.2f}" if t < 2 else f"{t:.1f}" for t in times.values()], fontsize=8
        )
        axes.set_xticks(range(len(times)), list(times))
    axes.set(xlabel="(classes, positives)", ylabel="ns an entry (less is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2, loc="upper left")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
