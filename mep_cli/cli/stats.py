"""`mep stats`."""

from dataclasses import asdict
from typing import Annotated

import typer

from mep_cli.cli import options, printing
from mep_cli.cli.inputs import InputOptions, with_input_options
from mep_cli.cli.stats_report import report_of, say_report
from mep_cli.rules.notes import Note


@with_input_options("stats")
def stats(
    scores: options.Scores,
    *,
    inputs: InputOptions,
    margin: Annotated[
        list[float] | None,
        typer.Option(
            metavar="M", help="Count the rows that meet it. May be repeated; by default a sweep."
        ),
    ] = None,
    move: Annotated[
        options.MoveName | None,
        typer.Option(help="positives, with --ids: an absent label has the lowest stored score."),
    ] = None,
    bounds: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LO HI", help="Count the rows that have an entry outside these."),
    ] = None,
    plot: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Save the chart as .png, .svg or .pdf (needs the plot extra)."
        ),
    ] = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Show how far positives lead now, to choose a margin and to find wrong labels.

    It needs one option that names the positives. A SRC is written like SCORES, or as :NAME for a
    column or an array of the same file.

    \b
    Examples:
      mep stats scores.npy --labels labels.npy
      mep stats fp32.npy --top 1 --against int8.npy
      mep stats shards/ --labels :label --margin 0.5 --margin 1 --plot gaps.png
    """
    from mep_cli.cli.chart import saving_chart
    from mep_cli.jobs.stats import Survey, stats_all
    from mep_cli.rules.movement import Movement

    margins = sorted(set(margin or ()))
    for value in margins:
        options.check_margin(value)
    inputs.check_one_margin(margin or None)
    places_labels = move == "positives" and {"ids", "labels"} <= set(inputs.sides)
    why = "changes no gap, but for --move positives with --ids and --labels. Leave it out."
    options.refuse_unless(places_labels, why, move=move)
    why = "cannot go with --against, which has no score for a label that is absent. Leave one out."
    options.refuse_unless("against" not in inputs.sides, why, move=move)
    survey = Survey(margins, Movement.of(move or "both", bounds))
    sources = inputs.sources(scores)
    with saving_chart(plot, sources) as draw:
        with printing.progress_bar(
            "Reading", "shards" if sources.first.is_dataset else "rows", quiet
        ) as progress:
            found, failures = stats_all(sources, survey, progress)
        report = report_of(found, survey, inputs.sides) | {
            "failures": [asdict(failure) for failure in failures]
        }
        draw(found, report)
    if json:
        printing.say_json(report)
    else:
        say_report(report)
        printing.say_notes([*report["notes"], *([Note(f"Wrote {plot}.")] if plot else [])], quiet)
    for failure in failures:
        printing.complain(failure.error)
    return printing.TROUBLE if failures else 0
