"""`mep stats`."""

import math
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mep_cli.cli import options, printing
from mep_cli.cli.printing import count, say, say_table
from mep_cli.rules.notes import Note

if TYPE_CHECKING:
    from mep_cli.jobs.stats import Stats

_QUANTILES = {
    "min": 0,
    "1%": 0.01,
    "5%": 0.05,
    "25%": 0.25,
    "median": 0.5,
    "75%": 0.75,
    "95%": 0.95,
    "99%": 0.99,
    "max": 1,
}
_BAR = 44


@options.with_side_inputs
def stats(
    scores: options.Scores,
    *,
    sides: options.Sides,
    margin: Annotated[
        list[float] | None,
        typer.Option(
            metavar="M", help="Count the rows that meet it. May be repeated; by default a sweep."
        ),
    ] = None,
    plot: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Save the chart as .png, .svg or .pdf (needs the plot extra)."
        ),
    ] = None,
    header: options.Header = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Show how far positives lead now, to choose a margin and to find wrong labels.

    \b
    Examples:
      mep stats scores.npy --labels labels.npy
      mep stats shards/ --labels :label --margin 0.5 --margin 1 --plot gaps.png
    """
    from mep_cli.cli.chart import saving_chart
    from mep_cli.jobs.inputs.sources import parse_sources
    from mep_cli.jobs.stats import stats_all

    margins = sorted(set(margin or ()))
    for value in margins:
        options.check_margin(value)
    sources = parse_sources(scores, sides, header)
    with saving_chart(plot, sources) as draw:
        with printing.progress_bar(
            "Reading", "shards" if sources.first.is_dataset else "rows", quiet
        ) as progress:
            found, failures = stats_all(sources, margins, progress)
        report = _report(found, margins) | {"failures": [asdict(failure) for failure in failures]}
        draw(found, report)
    if json:
        printing.say_json(report)
    else:
        _say_report(report)
        printing.say_notes([*report["notes"], *([Note(f"Wrote {plot}.")] if plot else [])], quiet)
    for failure in failures:
        printing.complain(failure.error)
    return printing.TROUBLE if failures else 0


def _report(found: "Stats", margins: list[float]) -> dict[str, Any]:
    gaps = found.gaps
    report: dict[str, Any] = {
        "rows": found.rows,
        "rows_skipped": found.rows_skipped,
        "rows_invalid": found.rows_invalid,
        "quantiles": {},
        "histogram": {"edges": [], "counts": []},
        "margins": [],
        "worst": [asdict(low) for low in found.worst],
        "notes": printing.gather_notes(found.notes, found.rows, found.rows_skipped),
    }
    if gaps.count:
        edges, counts = gaps.histogram(bins=20)
        meeting = {margin: gaps.rows_meeting(margin) for margin in margins or gaps.sweep()}
        report["quantiles"] = dict(
            zip(_QUANTILES, gaps.quantiles(list(_QUANTILES.values())), strict=True)
        )
        report["histogram"] = {"edges": edges.tolist(), "counts": counts.tolist()}
        report["margins"] = [
            {"margin": m, "rows": rows, "share": rows / gaps.count} for m, rows in meeting.items()
        ]
    return report


def _bar(share: float) -> str:
    if "utf" not in (sys.stdout.encoding or "").lower():
        return "#" * math.ceil(share * _BAR)
    whole, eighths = divmod(math.ceil(share * _BAR * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths]


def _say_report(report: dict[str, Any]) -> None:
    aside = [
        (report["rows_skipped"], "lack a positive or a negative"),
        (report["rows_invalid"], "are invalid"),
    ]
    say(f"{count(report['rows'], 'row')}{''.join(f'; {n:,} {why}' for n, why in aside if n)}.")
    if not report["quantiles"]:
        return
    say("A row's gap is its least positive minus its greatest negative.")
    say("")
    say("Gap quantiles")
    say_table(
        list(report["quantiles"]),
        [[f"{gap:.3g}" for gap in report["quantiles"].values()]],
        ">" * len(_QUANTILES),
    )
    say("")
    say("Rows by gap")
    edges, counts = report["histogram"]["edges"], report["histogram"]["counts"]
    bins = zip(edges, edges[1:], counts, strict=False)
    say_table(
        [],
        [[f"{lo:g}", "to", f"{hi:g}", f"{n:,}", _bar(n / max(counts))] for lo, hi, n in bins],
        ">>>><",
    )
    say("")
    say("Rows that already meet each margin; project would move the others")
    shares = [
        [f"{m['margin']:g}", f"{m['rows']:,}", f"{m['share']:.1%}", _bar(m["share"])]
        for m in report["margins"]
    ]
    say_table(["margin", "rows", "share", ""], shares, ">>><")
    if not report["worst"]:
        return
    say("")
    say("Worst rows, which often have wrong labels")
    worst = [
        [
            low["shard"] or "",
            str(low["row"]),
            f"{low['gap']:.4g}",
            str(low["positive"]),
            str(low["negative"]),
        ]
        for low in report["worst"]
    ]
    first = 0 if worst[0][0] else 1
    header = ["shard", "row", "gap", "least positive", "greatest negative"]
    say_table(header[first:], [row[first:] for row in worst], "<>>>>"[first:])
