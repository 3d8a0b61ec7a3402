"""The flags that several commands share, and their help."""

from typing import Annotated, Any

from typer import Argument, Option

from mep_cli.cli.flags import Flags
from mep_cli.job.options import HeadOptions, NamingOptions
from mep_cli.rules.hints import Hints


def _source(help_: str) -> Any:
    return Option(metavar="SRC", help=help_)


FIRST_ARGUMENT = (
    "FILE, FILE:NAME for a column or an array, - for standard input, or a folder or quoted glob of "
    "shards."
)
Scores = Annotated[str, Argument(metavar="SCORES", help=FIRST_ARGUMENT)]

NAMING = Flags(
    mask=_source("1 for the positives, 0 for the negatives."),
    labels=_source(
        "The positives: positions from 0, names of score columns or, with --ids or --class-ids, "
        "ids. -1 and -100 are no label."
    ),
    groups=_source(
        "An id for each row of a square similarity matrix. Equal ids are positives; the diagonal "
        "is ignored."
    ),
    qrels=Option(
        metavar="FILE",
        help="Graded documents for each query, as TREC or BEIR writes them. A TREC run needs "
        "nothing else; other scores need --by and --ids, or --query-ids and --class-ids.",
    ),
    positive_columns=Option(
        metavar="LIST",
        help="The same positives in every row: positions from 0, as in 0,1, or names of score "
        "columns.",
    ),
    top=Option(metavar="K", min=1, help="The positives are each row's own K highest entries."),
    labels_are=Option(
        help="Whether labels count positions from 0, name classes just as they are written, or "
        "are lists such as a,b."
    ),
    ignore_label=Option(
        metavar="LABEL",
        help="A label or a group that means none, as -1 and -100 do: a number or a word. If it is "
        "below 0, so does such an id. May be repeated.",
    ),
    label_scores=_source(
        "With --ids: the labels' own scores. A label that is absent takes the place of the lowest "
        "negative."
    ),
    column_groups=_source("With --groups: an id for each column, of queries by gallery."),
    query_ids=_source("With --qrels: the id of each row's query."),
    min_grade=Option(metavar="N", help="With --qrels: the least grade of a positive."),
    own_id=Option(help="With --qrels: whether a document that has its query's id takes part."),
)
ROWS = Flags(
    where=_source(
        "1 where an entry takes part, 0 where it is ignored. With one value a row, as in an "
        "attention mask, it skips whole rows."
    ),
    ids=_source(
        "The class id of each entry, as of top-k logits. An entry whose id is -1, -100 or null is "
        "ignored."
    ),
    row_margins=_source("Instead of --margin: a margin for each row."),
    by=_source("For one candidate a line: consecutive lines with an equal key form a row."),
    axis=Option(
        metavar="N", help="The axis of the classes, as 1 in (N, C, H, W). By default the last."
    ),
    shift=Option(
        metavar="N",
        min=0,
        max=2**31,
        help="Each position of a sequence gets the label that is N later, as for next tokens.",
    ),
    lower_is_better=Option(
        "--lower-is-better",
        help="The scores are distances: positives are to be the margin below the negatives.",
    ),
    log_probs=Option(
        "--log-probs",
        help="The scores are log-probabilities, and so are the targets: with the classes that are "
        "left out, each row adds up to 1.",
    ),
)
HEAD = Flags(
    dot=_source(
        "The scores are embeddings, to be multiplied with this matrix of (classes, width), or with "
        "a head that fit wrote."
    ),
    cosine=_source("As --dot, after each vector is scaled to length 1."),
    bias=_source(
        "With --dot: a number to add for each class. By default the bias beside the weight."
    ),
    no_bias=Option("--no-bias", help="Leave out the bias that is beside the weight."),
    scale=Option(metavar="X", help="Multiply the scores of the embeddings, as some models do."),
    class_ids=_source(
        "An id for each class, as of a corpus. Labels and sparse targets then hold these ids."
    ),
)
HINTS = Flags(
    header=Option(
        "--header/--no-header",
        help="Whether a first line of numbers in a text is its header.",
        show_default=False,
    ),
    footer=Option(metavar="N", min=0, help="Leave out the last N lines of a text, such as totals."),
    delimiter=Option(
        metavar="SIGN",
        help="What separates the cells of a text: tab, comma, semicolon, bar, space or one "
        "character. By default it is found.",
    ),
    quote=Option(help='Whether " encloses cells of a text (double) or is part of them (none).'),
    encoding=Option(
        metavar="NAME", help="That of text which is not UTF-8, as in windows-1252 or gbk."
    ),
    no_end_marker=Option(
        "--no-end-marker", help="Take an Arrow stream without its end marker as whole."
    ),
    integers=Option(
        help="What scores or vectors of 8 or 16 bits stand for: themselves, the bits of half "
        "floats, or eight signs a byte."
    ),
    pair_by_position=Option(
        "--pair-by-position",
        help="Pair the lines, columns and shards of two inputs in their order, even where their "
        "ids or names differ.",
    ),
)
FOLDERS = Flags(
    resume=Option("--resume", help="Skip shards finished from the same inputs and options."),
    shard=Option(metavar="I/N", help="Do only every N-th shard, starting with number I, from 0."),
    scheduler=Option(
        metavar="ADDRESS", help="Run the shards on the Dask cluster at tcp://HOST:PORT."
    ),
)
TO = Option(
    metavar="FORMAT",
    help="For a pipe or a dataset: npy, npz, safetensors, parquet, arrow (a stream), feather, csv, "
    "tsv, txt or jsonl.",
)
DEVICE = Option(metavar="NAME", help="auto, cpu, gpu or tpu, or as in gpu:1.")
KERNELS = "native is compiled, for CPUs and NVIDIA GPUs; portable runs on any device."

Naming = Annotated[NamingOptions, NAMING]
Head = Annotated[HeadOptions, HEAD]
FileHints = Annotated[Hints, HINTS]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print how the inputs would be read, and write nothing.")
]
Json = Annotated[bool, Option("--json", help="Print the summary or report as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No progress, summary or notes.")]
