"""The options of `project`, `verify` and `stats`. Each calls its function and prints the report.

The functions are imported late, so that --help loads no NumPy.
"""

import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated, Literal

from typer import Argument, Option

from mep_cli.cli import options as o
from mep_cli.cli import printing, reports
from mep_cli.files.paths import is_standard_output
from mep_cli.rules.notes import Note
from mep_cli.rules.rows import Norm

FormatName = Literal[
    "npy", "npz", "safetensors", "parquet", "arrow", "feather", "csv", "tsv", "txt", "jsonl"
]


def project(
    scores: o.Scores,
    *,
    margin: Annotated[
        float | None, Option(metavar="M", help="How far every positive must lead every negative.")
    ] = None,
    mask: o.Mask = None,
    labels: o.Labels = None,
    groups: o.Groups = None,
    column_groups: o.ColumnGroups = None,
    qrels: o.QrelsOption = None,
    min_grade: o.MinGrade = 1,
    query_ids: o.QueryIds = None,
    own_id: o.OwnIdOption = None,
    lower_is_better: o.LowerIsBetter = False,
    where: o.Where = None,
    axis: o.Axis = None,
    by: o.By = None,
    ids: o.Ids = None,
    label_scores: o.LabelScores = None,
    row_margins: o.RowMargins = None,
    dot: o.Dot = None,
    bias: o.Bias = None,
    no_bias: o.NoBias = False,
    scale: o.Scale = None,
    cosine: o.Cosine = None,
    class_ids: o.ClassIds = None,
    positive_columns: o.PositiveColumns = None,
    top: o.Top = None,
    shift: o.Shift = None,
    labels_are: o.LabelsAreOption = None,
    ignore_label: o.IgnoreLabel = None,
    integers: o.IntegersOption = None,
    header: o.Header = None,
    footer: o.Footer = None,
    delimiter: o.Delimiter = None,
    quote: o.QuoteOption = None,
    encoding: o.Encoding = None,
    no_end_marker: o.NoEndMarker = False,
    pair_by_position: o.PairByPosition = False,
    norm: o.NormOption = "l2",
    move: Annotated[o.MoveName, Option(help="Move only one side, or both.")] = "both",
    bounds: Annotated[
        tuple[float, float] | None,
        Option(metavar="LO HI", help="Keep the targets within these. Either may be -inf or inf."),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="FILE, FILE:NAME to keep the scores and add the targets, - for standard output, "
            "or a folder for a dataset. By default scores.npy gives scores.mep.npy.",
        ),
    ] = None,
    to: Annotated[
        FormatName | None,
        Option(
            metavar="FORMAT",
            help="For a pipe or a dataset: npy, npz, safetensors, parquet, arrow (a stream), "
            "feather, csv, tsv, txt or jsonl.",
        ),
    ] = None,
    levels: Annotated[
        bool,
        Option(
            "--levels",
            help="Instead of the targets, write two numbers a row: the floor that positives rise "
            "to, and the ceiling that negatives drop to.",
        ),
    ] = False,
    sparse: o.Sparse = None,
    log_probs: o.LogProbs = False,
    dtype: Annotated[
        o.DtypeName | None, Option(help="Cast the scores to this first, and store it.")
    ] = None,
    on_invalid: o.OnInvalid = "error",
    device: o.Device = "auto",
    kernel: Annotated[
        Literal["auto", "native", "portable", "direct"],
        Option(help=f"{o.KERNELS} direct is native on the CPU, and starts sooner, without JAX."),
    ] = "auto",
    chunk_rows: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Rows to read at a time. By default about 4 MB of them."),
    ] = None,
    resume: Annotated[
        bool,
        Option("--resume", help="Skip shards finished from the same inputs and options."),
    ] = False,
    shard: Annotated[
        str | None,
        Option(metavar="I/N", help="Do only every N-th shard, starting with number I, from 0."),
    ] = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run the shards on the Dask cluster at tcp://HOST:PORT."),
    ] = None,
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

    # A bar would run through text that is printed to the same terminal.
    to_terminal = sys.stdout.isatty() and (output or scores).startswith(("-", ":"))
    with printing.progress_bar("Projecting", "rows", quiet or to_terminal) as progress:
        announce = None if quiet else lambda note: printing.say(str(note), sys.stderr)
        report = command.project(scores, progress, announce, **o.typed(project, locals()))
    piped = is_standard_output(report["output"])
    as_text = partial(reports.say_project, report, piped, not (output or sys.stdout.isatty()))
    printing.say_summary(report, as_text, json, quiet, piped)
    return printing.status_of(report)


def verify(
    targets: Annotated[
        str,
        Argument(metavar="TARGETS", help="What to check, written like SCORES for project."),
    ],
    *,
    margin: Annotated[
        float | None,
        Option(
            metavar="M",
            help="By default the one in the file's metadata, as are --norm, --dtype, --move, "
            "--bounds, --levels, --sparse, --axis, --log-probs and --lower-is-better.",
        ),
    ] = None,
    scores: Annotated[
        str | None,
        Option(metavar="SRC", help="Also prove that each row is the nearest to these scores."),
    ] = None,
    mask: o.Mask = None,
    labels: o.Labels = None,
    groups: o.Groups = None,
    column_groups: o.ColumnGroups = None,
    qrels: o.QrelsOption = None,
    min_grade: o.MinGrade = 1,
    query_ids: o.QueryIds = None,
    own_id: o.OwnIdOption = None,
    lower_is_better: o.LowerIsBetter = False,
    where: o.Where = None,
    axis: o.Axis = None,
    by: o.By = None,
    ids: o.Ids = None,
    label_scores: o.LabelScores = None,
    row_margins: o.RowMargins = None,
    dot: o.Dot = None,
    bias: o.Bias = None,
    no_bias: o.NoBias = False,
    scale: o.Scale = None,
    cosine: o.Cosine = None,
    class_ids: o.ClassIds = None,
    positive_columns: o.PositiveColumns = None,
    top: o.Top = None,
    shift: o.Shift = None,
    labels_are: o.LabelsAreOption = None,
    ignore_label: o.IgnoreLabel = None,
    integers: o.IntegersOption = None,
    header: o.Header = None,
    footer: o.Footer = None,
    delimiter: o.Delimiter = None,
    quote: o.QuoteOption = None,
    encoding: o.Encoding = None,
    no_end_marker: o.NoEndMarker = False,
    pair_by_position: o.PairByPosition = False,
    norm: Annotated[Norm | None, Option(help="With --scores: the distance. By default l2.")] = None,
    dtype: Annotated[
        o.DtypeName | None,
        Option(help="With --scores: the dtype of the projection, if it is not the stored one."),
    ] = None,
    move: Annotated[
        o.MoveName | None, Option(help="With --scores: the side that was moved.")
    ] = None,
    bounds: Annotated[
        tuple[float, float] | None,
        Option(metavar="LO HI", help="The bounds that the targets must lie within."),
    ] = None,
    levels: Annotated[
        bool | None,
        Option(
            "--levels/--no-levels",
            help="With --scores: TARGETS holds each row's floor and ceiling.",
            show_default=False,
        ),
    ] = None,
    sparse: o.Sparse = None,
    log_probs: o.LogProbs = False,
    on_invalid: o.OnInvalid = "error",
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

    with printing.progress_bar("Verifying", "rows", quiet) as progress:
        report = command.verify(targets, progress, **o.typed(verify, locals()))
    if json:
        printing.say_json(report)
    else:
        reports.say_verify(report, on_invalid == "keep")
        printing.say_notes(report["notes"], quiet)
    return printing.status_of(report)


def stats(
    scores: o.Scores,
    *,
    against: Annotated[
        str | None,
        Option(
            metavar="SRC",
            help="The same scores in a lower precision: count the rows that it flips.",
        ),
    ] = None,
    against_ids: Annotated[
        str | None,
        Option(metavar="SRC", help="With --ids: its own ids. By default those of the same name."),
    ] = None,
    against_dot: Annotated[
        str | None,
        Option(
            metavar="SRC", help="With --dot: the same for another form of the head, as in int8."
        ),
    ] = None,
    against_bias: Annotated[
        str | None,
        Option(
            metavar="SRC", help="Its bias. By default the one beside it, or else that of --dot."
        ),
    ] = None,
    mask: o.Mask = None,
    labels: o.Labels = None,
    groups: o.Groups = None,
    column_groups: o.ColumnGroups = None,
    qrels: o.QrelsOption = None,
    min_grade: o.MinGrade = 1,
    query_ids: o.QueryIds = None,
    own_id: o.OwnIdOption = None,
    lower_is_better: o.LowerIsBetter = False,
    where: o.Where = None,
    axis: o.Axis = None,
    by: o.By = None,
    ids: o.Ids = None,
    label_scores: o.LabelScores = None,
    row_margins: o.RowMargins = None,
    dot: o.Dot = None,
    bias: o.Bias = None,
    no_bias: o.NoBias = False,
    scale: o.Scale = None,
    cosine: o.Cosine = None,
    class_ids: o.ClassIds = None,
    positive_columns: o.PositiveColumns = None,
    top: o.Top = None,
    shift: o.Shift = None,
    labels_are: o.LabelsAreOption = None,
    ignore_label: o.IgnoreLabel = None,
    integers: o.IntegersOption = None,
    header: o.Header = None,
    footer: o.Footer = None,
    delimiter: o.Delimiter = None,
    quote: o.QuoteOption = None,
    encoding: o.Encoding = None,
    no_end_marker: o.NoEndMarker = False,
    pair_by_position: o.PairByPosition = False,
    margin: Annotated[
        list[float] | None,
        Option(
            metavar="M", help="Count the rows that meet it. May be repeated; by default a sweep."
        ),
    ] = None,
    move: Annotated[
        o.MoveName | None,
        Option(help="positives, with --ids: an absent label has the lowest stored score."),
    ] = None,
    bounds: Annotated[
        tuple[float, float] | None,
        Option(metavar="LO HI", help="Count the rows that have an entry outside these."),
    ] = None,
    rows: Annotated[
        str | None,
        Option(
            metavar="OUT",
            help="Write a table with a line for each row: its number, the other columns, its gap, "
            "its best negative, and whether it flips.",
        ),
    ] = None,
    plot: Annotated[
        str | None,
        Option(metavar="FILE", help="Save the chart as .png, .svg or .pdf (needs the plot extra)."),
    ] = None,
    json: o.Json = False,
    quiet: o.Quiet = False,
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
    from mep_cli.commands import stats as command

    with printing.progress_bar("Reading", "rows", quiet) as progress:
        report = command.stats(scores, progress, **o.typed(stats, locals()))
    # A table that is piped leaves standard error to the report.
    with redirect_stdout(sys.stderr if is_standard_output(rows or "") else sys.stdout):
        if json:
            printing.say_json(report)
        else:
            reports.say_stats(report)
            wrote = [Note(f"Wrote {path}.") for path in (plot, rows) if path and path != "-"]
            printing.say_notes([*report["notes"], *wrote], quiet)
    return printing.status_of(report)
