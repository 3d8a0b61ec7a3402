"""`fit`, `predict` and `repair`. Each makes its job, calls its function and prints the report."""

import sys
from functools import partial
from typing import Annotated, Literal

from typer import Argument, Option

from mep_cli.cli import options as o
from mep_cli.cli import printing, reports
from mep_cli.cli.flags import Flags, Narrowed
from mep_cli.files.paths import is_standard_output
from mep_cli.job.options import (
    AnswerOptions,
    ExampleOptions,
    FitOptions,
    HeadOptions,
    NamingOptions,
    OutputOptions,
    RepairOptions,
    RunOptions,
)

Embeddings = Annotated[str, Argument(metavar="EMBEDDINGS", help=o.FIRST_ARGUMENT)]
AllSplits = Annotated[
    bool, Option("--all-splits", help="Learn from all the splits of a dataset, even its test rows.")
]
_DOT = Option(metavar="SRC", help="A head that fit wrote, or any matrix of (classes, width).")
_CLASS_IDS = Option(metavar="SRC", help="A name or an id for each class.")
_HEAD = o.HEAD.only("bias no_bias scale cosine", dot=_DOT, class_ids=_CLASS_IDS)
_HEAD_TO_MEND = o.HEAD.only(
    "bias no_bias scale", dot=Narrowed(str, _DOT, is_required=True), class_ids=_CLASS_IDS
)
_MASK = Option(
    metavar="SRC",
    help="Instead of --labels: 0 or 1 for each class. Its columns' names are the classes.",
)
PASSES = Flags(
    device=o.DEVICE,
    kernel=Narrowed(
        Literal["auto", "native", "portable"],
        Option(help="For the passes over the rows: native is compiled, and portable is NumPy."),
    ),
)
_LABELS_OF_FIT = o.NAMING.only(
    "labels_are ignore_label",
    mask=_MASK,
    labels=Option(
        metavar="SRC",
        help="Integers or strings, one or several a row. null, -1 and -100 are no label.",
    ),
)
_EXAMPLES = Flags(
    weights=Option(metavar="SRC", help="A weight for each row. 0 skips it."),
    split_by=Option(
        metavar="SRC", help="A key for each row, such as a patient. Its rows are held out together."
    ),
)
_FIT = Flags(
    tags=Option("--tags", help="Each row's labels are a set of tags, which may be empty."),
    rows=Option(
        metavar="OUT",
        help="Write a table in which each row is judged by a head that never saw it. The lowest "
        "gaps may be wrong labels.",
    ),
    penalty=Option(
        metavar="P",
        help="How strongly the head is held to the class means. By default it is chosen on "
        "held-out rows.",
    ),
    margin=Option(metavar="M", help="It only scales the head."),
    balanced=Option("--balanced", help="Weigh all classes equally."),
    tolerance=Option(metavar="T", help="Stop when the duality gap is this share of the objective."),
    seed=Option(metavar="N", min=0, help="The same seed gives the same head."),
)


def fit(
    embeddings: Embeddings,
    *,
    naming: Annotated[NamingOptions, _LABELS_OF_FIT],
    all_splits: AllSplits = False,
    examples: Annotated[ExampleOptions, _EXAMPLES],
    fitting: Annotated[FitOptions, _FIT],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="By default train.npy gives train.head.safetensors.",
        ),
    ] = None,
    hints: o.FileHints,
    run: Annotated[RunOptions, PASSES],
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Fit a linear head to embeddings and their labels.

    The classes are the distinct labels, sorted. A SRC is written like EMBEDDINGS, or as :NAME for a
    column or an array of the same file.

    \b
    Examples:
      mep fit train.parquet:embedding --labels :intent -o head.safetensors
      mep fit train.parquet:embedding --labels :intent --split-by :user --rows doubts.csv
      mep fit posts.parquet:embedding --labels :topics --tags -o tagger.safetensors
    """
    from mep_cli.commands import fit as command
    from mep_cli.job.parse import job_of

    job = job_of("fit", embeddings, hints, naming, examples=examples)
    with printing.progress_bar("Fitting", "rows", quiet) as progress:
        report = command.fit(job, fitting, output, run, all_splits, dry_run, progress)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    piped = any(map(is_standard_output, (report["output"], (fitting.rows or "").partition(":")[0])))
    printing.say_summary(report, partial(reports.say_fit, report), json, quiet, piped)
    return 0


_ASKED = Flags(
    top=Option(
        metavar="K", min=1, help="Give lists of the K best classes and their probabilities."
    ),
    accuracy=Option(
        metavar="A",
        help="Answer only where the head is sure enough for this share of the answers to be right, "
        "with 95% confidence. Other rows get null.",
    ),
    unknown=Option(
        metavar="S",
        help="Give null to rows that are like no known class. It costs this share of the others.",
    ),
)
_ANSWERS = Flags(
    output=Option(
        "--output",
        "-o",
        metavar="OUT",
        help="A table; FILE:NAME to keep the embeddings and add NAME_prediction and so on; "
        "- for standard output; or a folder for a dataset. By default new.parquet gives "
        "new.answers.parquet, and new.npy gives new.answers.csv.",
    ),
    to=Narrowed(
        Literal["parquet", "arrow", "feather", "csv", "tsv", "txt", "jsonl"] | None,
        Option(
            metavar="FORMAT",
            help="For a pipe or a folder: parquet, arrow (a stream), feather, csv, tsv, txt "
            "or jsonl.",
        ),
    ),
    **o.FOLDERS,
)


def predict(
    embeddings: Embeddings,
    *,
    head: Annotated[HeadOptions, _HEAD],
    asked: Annotated[AnswerOptions, _ASKED],
    results: Annotated[OutputOptions, _ANSWERS],
    hints: o.FileHints,
    device: Annotated[str, o.DEVICE] = "auto",
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Add each row's prediction, its probability, its gap and its score to the other columns.

    The gap is the best score minus the second best. A head of tags gives lists.

    \b
    Examples:
      mep predict new.npy --dot head.safetensors --top 3 -o answers.parquet
      mep predict new.parquet:embedding --dot model.safetensors:head.weight -o - --to csv
      mep predict new.parquet:embedding --dot head.safetensors --accuracy 0.99 --unknown 0.05
      mep predict new.npy --cosine names.npy --class-ids names.txt
      mep predict shards/ --dot head.safetensors -o answers/ --resume
    """
    from mep_cli.commands import predict as command
    from mep_cli.job.parse import job_of

    job = job_of("predict", embeddings, hints, head=head)
    to_terminal = sys.stdout.isatty() and (results.output or embeddings).startswith(("-", ":"))
    with printing.progress_bar("Predicting", "rows", quiet or to_terminal) as progress:
        report = command.predict(job, asked, results, device, dry_run, progress)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    piped = is_standard_output(report["output"])
    printing.say_summary(
        report,
        partial(reports.say_predict, report, piped, bool(asked.accuracy or asked.unknown)),
        json,
        quiet,
        piped,
    )
    return printing.status_of(report)


_LABELS_OF_REPAIR = o.NAMING.only(
    "labels_are ignore_label",
    mask=_MASK,
    labels=Option(metavar="SRC", help="The right classes of these rows."),
)
_REPAIR = Flags(
    margin=Option(metavar="M", help="How far the right classes must lead all others."),
    keep=Option(
        metavar="SRC",
        help="Embeddings whose answers must stay, by their old gap or the margin if that is "
        "less. They need no labels.",
    ),
    give_way=Option(
        metavar="COSINE",
        min=0,
        max=1,
        help="Let go of kept rows with another answer that are at least this close to a row "
        "that is mended. By default only exact copies give way.",
    ),
)


def repair(
    embeddings: Embeddings,
    *,
    naming: Annotated[NamingOptions, _LABELS_OF_REPAIR],
    head: Annotated[HeadOptions, _HEAD_TO_MEND],
    repairing: Annotated[RepairOptions, _REPAIR],
    all_splits: AllSplits = False,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="By default head.safetensors gives head.mended.safetensors.",
        ),
    ] = None,
    hints: o.FileHints,
    run: Annotated[RunOptions, PASSES],
    dry_run: o.DryRun = False,
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Find the nearest head in which these rows meet the margin.

    It keeps the head's dtype, and checks the stored weights before it writes them.

    \b
    Examples:
      mep repair wrong.parquet:embedding --labels :intent --dot w.npy --bias b.npy --margin 1
      mep repair wrong.npy --labels right.npy --dot head.safetensors --margin 0.1 --keep seen.npy
    """
    from mep_cli.commands import repair as command
    from mep_cli.job.parse import job_of

    job = job_of("repair", embeddings, hints, naming, head=head)
    with printing.progress_bar("Repairing", "rows", quiet) as progress:
        report = command.repair(job, repairing, output, run, all_splits, dry_run, progress)
    if dry_run:
        return reports.say_plan(report, json, quiet)
    piped = is_standard_output(report["output"])
    printing.say_summary(report, partial(reports.say_repair, report), json, quiet, piped)
    return 0
