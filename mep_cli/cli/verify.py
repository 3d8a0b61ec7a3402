"""`mep verify`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from mep_cli.cli import options, printing
from mep_cli.cli.printing import count, say
from mep_cli.rules.rows import Norm

_PROBLEMS = {
    "invalid": "is invalid: a NaN or null, a positive of -inf or a negative of +inf",
    "not_optimal": "is not the nearest row to its scores",
}


@options.with_side_inputs
def verify(
    targets: Annotated[
        str,
        typer.Argument(metavar="TARGETS", help="What to check, written like SCORES for project."),
    ],
    margin: options.Margin,
    *,
    sides: options.Sides,
    norm: Annotated[
        Norm | None, typer.Option(help="With --scores: the distance. By default l2.")
    ] = None,
    dtype: Annotated[
        options.DtypeName | None,
        typer.Option(
            help="With --scores: the dtype of the projection, if it is not the stored one."
        ),
    ] = None,
    on_invalid: options.OnInvalid = "error",
    header: options.Header = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> int:
    """Check that every row meets the margin exactly. Exits with 1 if a row is wrong.

    \b
    Examples:
      mep verify scores.mep.npy --mask mask.npy --margin 0.3 --scores scores.npy
      mep verify out.parquet:target --labels :label --margin 0.3 --scores :logits
    """
    from mep_cli.jobs.inputs.sources import parse_sources
    from mep_cli.jobs.verify import Check, verify_all

    options.check_margin(margin)
    has_scores = sides["scores"] is not None
    why = "is for the proof that rows are the nearest. Add --scores, or leave it out."
    options.refuse_unless(has_scores, why, norm=norm, dtype=dtype)
    sources = parse_sources(targets, sides, header)
    check = Check(margin, norm or "l2", dtype, on_invalid == "keep")
    with printing.progress_bar(
        "Verifying", "shards" if sources.first.is_dataset else "rows", quiet
    ) as progress:
        found, failures = verify_all(sources, check, progress)

    wrong = found.rows_violating + found.rows_not_optimal
    report: dict[str, Any] = {
        "ok": not wrong and not failures,
        "margin": margin,
        "norm": check.norm if has_scores else None,
    }
    report |= asdict(found) | {"failures": [asdict(failure) for failure in failures]}
    notes = printing.gather_notes(found.notes, found.rows, found.rows_skipped)
    if json:
        printing.say_json(report | {"notes": notes})
    else:
        _say_report(report, check.keep_invalid)
        printing.say_notes(notes, quiet)
    for failure in failures:
        printing.complain(failure.error)
    return printing.TROUBLE if failures else printing.WRONG_ROW if wrong else 0


def _say_report(report: dict[str, Any], keeps_invalid: bool) -> None:
    violating, not_optimal = report["rows_violating"], report["rows_not_optimal"]
    kept = report["rows_invalid"] if keeps_invalid else 0
    aside = [
        (report["rows_skipped"], "skipped for want of a positive or a negative"),
        (kept, "invalid and kept"),
    ]
    rest = "".join(f"; {number:,} {fate}" for number, fate in aside if number)
    if violating or not_optimal:
        faults = [(violating, f"short of margin {report['margin']}"), (not_optimal, "not optimal")]
        listed = ", ".join(f"{number:,} {fault}" for number, fault in faults if number)
        say(f"FAILED: of {count(report['rows'], 'row')}, {listed}{rest}. The worst:")
    else:
        verdict = (
            f"INCOMPLETE: {count(len(report['failures']), 'shard')} not checked. In the rest,"
            if report["failures"]
            else "OK:"
        )
        optimal = (
            f", and each is the nearest such row in {report['norm'].upper()}"
            if report["norm"]
            else ""
        )
        checked = count(report["rows"] - report["rows_skipped"] - kept, "row")
        say(f"{verdict} margin {report['margin']} holds exactly in {checked}{optimal}{rest}.")
    for wrong in report["worst"]:
        problem = _PROBLEMS.get(wrong["problem"]) or f"falls short by {wrong['shortfall']:.6g}"
        say(f"  {wrong['shard'] + ', ' if wrong['shard'] else ''}row {wrong['row']} {problem}")
