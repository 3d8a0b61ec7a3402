"""`project`, `verify` and `stats`. Each makes its job, calls its function and prints the report.

The functions are imported late, so that --help loads no NumPy.
"""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated

from typer import Argument, Option

from mep_cli.cli import options as o
from mep_cli.cli import printing, reports
from mep_cli.cli.flags import Flags
from mep_cli.files.paths import is_standard_output
from mep_cli.job.options import (
    ClaimOptions,
    ComparedOptions,
    OutputOptions,
    ProjectionOptions,
    RowOptions,
    RunOptions,
    StatsOptions,
)
from mep_cli.rules.notes import Note

_SPARSE = Option(
    metavar="K",
    min=2,
    max=2**27,
    help="The targets are K entries a row, with their ids: the positives, and then the highest "
    "negatives.",
)
_NEGATIVES = Option(
    metavar="N",
    min=1,
    max=2**27,
    help="As --sparse, with all of a row's positives and then N negatives. target_positives counts "
    "the positives.",
)
_ON_INVALID = Option(
    help="For a row with a NaN or no finite answer: fail, or let it pass unchanged."
)
_PROJECTION = Flags(
    margin=Option(metavar="M", help="How far every positive must lead every negative."),
    norm=Option("--norm", help="The distance to minimise."),
    move=Option(help="Move only one side, or both."),
    bounds=Option(
        metavar="LO HI", help="Keep the targets within these. Either may be -inf or inf."
    ),
    dtype=Option(help="Cast the scores to this first, and store it."),
    levels=Option(
        "--levels",
        help="Instead of the targets, write two numbers a row: the floor that positives rise "
        "to, and the ceiling that negatives drop to.",
    ),
    sparse=_SPARSE,
    negatives=_NEGATIVES,
    on_invalid=_ON_INVALID,
)
_OUTPUT = Flags(
    output=Option(
        "--output",
        "-o",
        metavar="OUT",
        help="FILE, FILE:NAME to keep the scores and add the targets, - for standard output, "
        "or a folder for a dataset. By default scores.npy gives scores.mep.npy.",
    ),
    to=o.TO,
    **o.FOLDERS,
)
_RUN = Flags(
    kernel=Option(help=f"{o.KERNELS} direct is native on the CPU, and starts sooner, without JAX."),
    chunk_rows=Option(
        metavar="N", min=1, help="Rows to read at a time. By default about 4 MB of them."
    ),
    device=o.DEVICE,
)


def project(
    scores: o.Scores,
    *,
    naming: o.Naming,
    rows: Annotated[RowOptions, o.ROWS],
    head: o.Head,
    hints: o.FileHints,
    projection: Annotated[ProjectionOptions, _PROJECTION],
    results: Annotated[OutputOptions, _OUTPUT],
    run: Annotated[RunOptions, _RUN],
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Move each row to the nearest row that meets the margin.

    It needs a margin, and one option that names the positives. A SRC is written like SCORES, or as
    :NAME for a column or an array of the same file.

    \b
    Examples:
      mep project scores.npy --mask mask.npy --margin 0.3
      mep project data.parquet:logits --labels :label --margin 0.3 -o out.parquet:target
      mep project ranked.parquet:score --by :query --mask :label --margin 1
      mep project run.txt --qrels qrels.txt --margin 1
      mep project topk.npz:logits --ids :ids --labels :tokens --move positives --margin 1
      mep project emb.npy --cosine emb.npy --groups ids.npy --margin 0.1 --sparse 64
      mep project shards/ --labels :label --margin 1 -o targets/ --resume
    """
    from mep_cli.commands import project as command
    from mep_cli.job.parse import job_of

    job = job_of("project", scores, hints, naming, rows, head)
    # A bar would run through text that is printed to the same terminal.
    to_terminal = sys.stdout.isatty() and (results.output or scores).startswith(("-", ":"))
    with printing.progress_bar("Projecting", "rows", quiet or to_terminal) as progress:
        announce = None if quiet else lambda note: printing.say(str(note), sys.stderr)
        report = command.project(job, projection, results, run, dry_run, progress, announce)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    piped = is_standard_output(report["output"])
    as_text = partial(
        reports.say_project, report, piped, not (results.output or sys.stdout.isatty())
    )
    printing.say_summary(report, as_text, json, quiet, piped)
    return printing.status_of(report)


_CLAIM = Flags(
    margin=Option(
        metavar="M",
        help="By default the one in the file's metadata, as are --norm, --dtype, --move, "
        "--bounds, --levels, --sparse, --negatives, --axis, --log-probs and --lower-is-better.",
    ),
    norm=Option(help="With --scores: the distance. By default l2."),
    move=Option(help="With --scores: the side that was moved."),
    bounds=Option(metavar="LO HI", help="The bounds that the targets must lie within."),
    dtype=Option(help="With --scores: the dtype of the projection, if it is not the stored one."),
    levels=Option(
        "--levels/--no-levels",
        help="With --scores: TARGETS holds each row's floor and ceiling.",
        show_default=False,
    ),
    sparse=_SPARSE,
    negatives=_NEGATIVES,
    on_invalid=_ON_INVALID,
)
_SCORES = Flags(
    scores=Option(metavar="SRC", help="Also prove that each row is the nearest to these scores."),
)


def verify(
    targets: Annotated[
        str,
        Argument(metavar="TARGETS", help="What to check, written like SCORES for project."),
    ],
    *,
    compared: Annotated[ComparedOptions, _SCORES],
    naming: o.Naming,
    rows: Annotated[RowOptions, o.ROWS],
    head: o.Head,
    hints: o.FileHints,
    claim: Annotated[ClaimOptions, _CLAIM],
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Check that every row meets the margin exactly. Exits with 1 if a row is wrong.

    Name the positives as you did for project. A SRC is written like TARGETS, or as :NAME for a
    column or an array of the same file.

    \b
    Examples:
      mep verify scores.mep.npy --mask mask.npy --margin 0.3 --scores scores.npy
      mep verify out.parquet:target --labels :label --margin 0.3 --scores :logits
    """
    from mep_cli.commands import verify as command
    from mep_cli.job.parse import job_of

    job = job_of("verify", targets, hints, naming, rows, head, compared)
    with printing.progress_bar("Verifying", "rows", quiet) as progress:
        report = command.verify(job, claim, dry_run, progress)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    if json:
        printing.say_json(report)
    else:
        reports.say_verify(report, claim.on_invalid == "keep")
        printing.say_notes(report["notes"], quiet)
    return printing.status_of(report)


_AGAINST = Flags(
    against=Option(
        metavar="SRC",
        help="The same scores in a lower precision: count the rows that it flips.",
    ),
    against_ids=Option(
        metavar="SRC", help="With --ids: its own ids. By default those of the same name."
    ),
    against_dot=Option(
        metavar="SRC", help="With --dot: the same for another form of the head, as in int8."
    ),
    against_bias=Option(
        metavar="SRC", help="Its bias. By default the one beside it, or else that of --dot."
    ),
)
_STATS = Flags(
    margin=Option(
        metavar="M", help="Count the rows that meet it. May be repeated; by default a sweep."
    ),
    move=Option(help="positives, with --ids: an absent label has the lowest stored score."),
    bounds=Option(metavar="LO HI", help="Count the rows that have an entry outside these."),
    rows=Option(
        metavar="OUT",
        help="Write a table with a line for each row: its number, the other columns, its gap, "
        "its best negative, and whether it flips.",
    ),
    classes=Option(
        metavar="OUT",
        help="Write a table with a line for each class: its rows, precision, recall and F1, and "
        "what it is most often taken for.",
    ),
    plot=Option(
        metavar="FILE", help="Save the chart as .png, .svg or .pdf (needs the plot extra)."
    ),
)
_ROWS_OF_STATS = o.ROWS.only("where ids row_margins by axis shift lower_is_better")


def stats(
    scores: o.Scores,
    *,
    compared: Annotated[ComparedOptions, _AGAINST],
    naming: o.Naming,
    layout: Annotated[RowOptions, _ROWS_OF_STATS],
    head: o.Head,
    hints: o.FileHints,
    asked: Annotated[StatsOptions, _STATS],
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Measure the scores, and show how far positives lead, to choose a margin.

    It needs one option that names the positives. A SRC is written like SCORES, or as :NAME for a
    column or an array of the same file.

    \b
    Examples:
      mep stats scores.npy --labels labels.npy
      mep stats fp32.npy --top 1 --against int8.npy
      mep stats shards/ --labels :label --margin 0.5 --margin 1 --plot gaps.png
    """
    from mep_cli.commands import stats as command
    from mep_cli.job.parse import job_of

    job = job_of("stats", scores, hints, naming, layout, head, compared)
    with printing.progress_bar("Reading", "rows", quiet) as progress:
        report = command.stats(job, asked, dry_run, progress)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    # A table that is piped leaves standard error to the report.
    written = [path for path in (asked.plot, asked.rows, asked.classes) if path]
    with redirect_stdout(sys.stderr if any(map(is_standard_output, written)) else sys.stdout):
        if json:
            printing.say_json(report)
        else:
            reports.say_stats(report)
            wrote = [Note(f"Wrote {path}.") for path in written if path != "-"]
            printing.say_notes([*report["notes"], *wrote], quiet)
    return printing.status_of(report)
