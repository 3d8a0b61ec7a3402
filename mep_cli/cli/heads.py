"""The options of `fit`, `predict` and `repair`. Each calls its function and prints the report."""

import sys
from functools import partial
from typing import Annotated, Literal

from typer import Argument, Option

from mep_cli.cli import options as o
from mep_cli.cli import printing, reports
from mep_cli.files.paths import is_standard_output

Embeddings = Annotated[str, Argument(metavar="EMBEDDINGS", help=o.FIRST_ARGUMENT)]
Head = Annotated[
    str, Option(metavar="SRC", help="A head that fit wrote, or any matrix of (classes, width).")
]
ClassIds = Annotated[str | None, Option(metavar="SRC", help="A name or an id for each class.")]
Mask = Annotated[
    str | None,
    Option(
        metavar="SRC",
        help="Instead of --labels: 0 or 1 for each class. Its columns' names are the classes.",
    ),
]
AllSplits = Annotated[
    bool, Option("--all-splits", help="Learn from all the splits of a dataset, even its test rows.")
]
Kernel = Annotated[
    Literal["auto", "native", "portable"],
    Option(help="For the passes over the rows: native is compiled, and portable is NumPy."),
]


def fit(
    embeddings: Embeddings,
    *,
    labels: Annotated[
        str | None,
        Option(
            metavar="SRC",
            help="Integers or strings, one or several a row. null, -1 and -100 are no label.",
        ),
    ] = None,
    mask: Mask = None,
    labels_are: o.LabelsAreOption = None,
    ignore_label: o.IgnoreLabel = None,
    all_splits: AllSplits = False,
    penalty: Annotated[
        float | None,
        Option(
            metavar="P",
            help="How strongly the head is held to the class means. By default it is chosen on "
            "held-out rows.",
        ),
    ] = None,
    margin: Annotated[float, Option(metavar="M", help="It only scales the head.")] = 1.0,
    balanced: Annotated[bool, Option("--balanced", help="Weigh all classes equally.")] = False,
    tolerance: Annotated[
        float, Option(metavar="T", help="Stop when the duality gap is this share of the objective.")
    ] = 0.01,
    seed: Annotated[int, Option(metavar="N", min=0, help="The same seed gives the same head.")] = 0,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="By default train.npy gives train.head.safetensors.",
        ),
    ] = None,
    integers: o.IntegersOption = None,
    header: o.Header = None,
    footer: o.Footer = None,
    delimiter: o.Delimiter = None,
    quote: o.QuoteOption = None,
    encoding: o.Encoding = None,
    no_end_marker: o.NoEndMarker = False,
    pair_by_position: o.PairByPosition = False,
    device: o.Device = "auto",
    kernel: Kernel = "auto",
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Fit a linear head to embeddings and their labels.

    The classes are the distinct labels, sorted. A SRC is written like EMBEDDINGS, or as :NAME for a
    column or an array of the same file.

    \b
    Examples:
      mep fit train.parquet:embedding --labels :intent -o head.safetensors
      mep stats test.parquet:embedding --labels :intent --dot head.safetensors
    """
    from mep_cli.commands import heads as command

    with printing.progress_bar("Fitting", "rows", quiet) as progress:
        report = command.fit(embeddings, progress, **o.typed(fit, locals()))
    piped = is_standard_output(report["output"])
    printing.say_summary(report, partial(reports.say_fit, report), json, quiet, piped)
    return 0


def predict(
    embeddings: Embeddings,
    *,
    dot: Head,
    bias: o.Bias = None,
    no_bias: o.NoBias = False,
    scale: o.Scale = None,
    class_ids: ClassIds = None,
    top: Annotated[
        int | None,
        Option(
            metavar="K", min=1, help="Give lists of the K best classes and their probabilities."
        ),
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="One table, also for a dataset; FILE:NAME to keep the embeddings and add "
            "NAME_prediction and so on; or - for standard output. By default new.parquet gives "
            "new.answers.parquet, and new.npy gives new.answers.csv.",
        ),
    ] = None,
    to: Annotated[
        Literal["parquet", "arrow", "feather", "csv", "tsv", "txt", "jsonl"] | None,
        Option(
            metavar="FORMAT",
            help="For a pipe: parquet, arrow (a stream), feather, csv, tsv, txt or jsonl.",
        ),
    ] = None,
    integers: o.IntegersOption = None,
    header: o.Header = None,
    footer: o.Footer = None,
    delimiter: o.Delimiter = None,
    quote: o.QuoteOption = None,
    encoding: o.Encoding = None,
    no_end_marker: o.NoEndMarker = False,
    pair_by_position: o.PairByPosition = False,
    device: o.Device = "auto",
    json: o.Json = False,
    quiet: o.Quiet = False,
) -> int:
    """Add each row's prediction, its probability and its gap to the input's other columns.

    The gap is the best score minus the second best.

    \b
    Examples:
      mep predict new.npy --dot head.safetensors --top 3 -o answers.parquet
      mep predict new.parquet:embedding --dot model.safetensors:head.weight -o - --to csv
    """
    from mep_cli.commands import predict as command

    to_terminal = sys.stdout.isatty() and (output or embeddings).startswith(("-", ":"))
    with printing.progress_bar("Predicting", "rows", quiet or to_terminal) as progress:
        report = command.predict(embeddings, progress, **o.typed(predict, locals()))
    piped = is_standard_output(report["output"])
    printing.say_summary(report, partial(reports.say_predict, report, piped), json, quiet, piped)
    return 0


def repair(
    embeddings: Embeddings,
    *,
    labels: Annotated[
        str | None, Option(metavar="SRC", help="The right classes of these rows.")
    ] = None,
    mask: Mask = None,
    dot: Head,
    margin: Annotated[
        float, Option(metavar="M", help="How far the right classes must lead all others.")
    ],
    keep: Annotated[
        str | None,
        Option(
            metavar="SRC",
            help="Embeddings whose answers must stay, by their old gap or the margin if that is "
            "less. They need no labels.",
        ),
    ] = None,
    give_way: Annotated[
        float | None,
        Option(
            metavar="COSINE",
            min=0,
            max=1,
            help="Let go of kept rows with another answer that are at least this close to a row "
            "that is mended. By default only exact copies give way.",
        ),
    ] = None,
    bias: o.Bias = None,
    no_bias: o.NoBias = False,
    scale: o.Scale = None,
    class_ids: ClassIds = None,
    labels_are: o.LabelsAreOption = None,
    ignore_label: o.IgnoreLabel = None,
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
    integers: o.IntegersOption = None,
    header: o.Header = None,
    footer: o.Footer = None,
    delimiter: o.Delimiter = None,
    quote: o.QuoteOption = None,
    encoding: o.Encoding = None,
    no_end_marker: o.NoEndMarker = False,
    pair_by_position: o.PairByPosition = False,
    device: o.Device = "auto",
    kernel: Kernel = "auto",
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
    from mep_cli.commands import heads as command

    with printing.progress_bar("Repairing", "rows", quiet) as progress:
        report = command.repair(embeddings, progress, **o.typed(repair, locals()))
    piped = is_standard_output(report["output"])
    printing.say_summary(report, partial(reports.say_repair, report), json, quiet, piped)
    return 0
