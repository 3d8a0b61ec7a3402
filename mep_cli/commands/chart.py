"""The chart of `mep stats --plot`."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np

from mep_cli.checks.gaps import Gaps
from mep_cli.commands.reports import Report
from mep_cli.files.output import open_output
from mep_cli.files.paths import check_not_an_input
from mep_cli.plan.sources import Sources
from mep_cli.rules.errors import MepError

_BEHIND, _AHEAD = "#d1603d", "#2a6f97"


def _draw(gaps: Gaps, report: Report, kind: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    ends = ("negative", "positive") if "lower_is_better" in report else ("positive", "negative")
    left.set(xlabel="gap (least {} minus greatest {})".format(*ends), ylabel="rows")
    right.set(xlabel="margin", title="Rows that already meet each margin", ylim=(0, 1.08))
    left.yaxis.set_major_locator(MaxNLocator(integer=True))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    if gaps.count:
        edges, counts = gaps.histogram(bins=50)
        shown = np.isfinite(edges[:-1]) & np.isfinite(edges[1:])
        starts, widths = edges[:-1][shown], np.diff(edges)[shown]
        for side, colour, label in (
            (starts < 0, _BEHIND, "a negative leads"),
            (starts >= 0, _AHEAD, "positives lead"),
        ):
            if side.any():
                left.bar(
                    starts[side],
                    counts[shown][side],
                    widths[side],
                    align="edge",
                    color=colour,
                    label=label,
                    edgecolor="white",
                    linewidth=0.4,
                )
        median = report["quantiles"]["median"]
        if np.isfinite(median):
            left.axvline(
                median, color="black", linestyle="--", linewidth=1, label=f"median {median:.3g}"
            )
            left.legend(frameon=False)
        outside = int(counts[~shown].sum())
        beyond = f" ({outside:,} beyond the axis)" if outside else ""
        left.set_title(f"Gaps of {gaps.count:,} rows{beyond}")
        shares = [margin["share"] for margin in report["margins"]]
        names = ["own" if m["margin"] is None else f"{m['margin']:g}" for m in report["margins"]]
        bars = right.bar(range(len(shares)), shares, tick_label=names, color=_AHEAD)
        right.bar_label(bars, [f"{share:.1%}" for share in shares], padding=2, fontsize=9)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=130)
    return image.getvalue()


def _kind_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()[1:]


def check_chart(path: str | None, sources: Sources) -> None:
    if path is None:
        return
    if _kind_of(path) not in ("png", "svg", "pdf"):
        raise MepError(f"--plot {path}: give a name that ends in .png, .svg or .pdf.")
    if not find_spec("matplotlib"):
        raise MepError("--plot needs matplotlib. In mep's folder, run: pip install '.[plot]'")
    check_not_an_input(path, sources.paths)


@contextmanager
def saving_chart(path: str | None) -> Iterator[Callable[[Gaps, Report], object]]:
    """The file is opened before the data is read, in case it cannot be."""
    if path is None:
        yield lambda gaps, report: None
        return
    with open_output(path, flag="--plot") as output:
        yield lambda gaps, report: output.write(_draw(gaps, report, _kind_of(path)))
