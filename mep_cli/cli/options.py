"""The options that several commands share."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Annotated, Any, Literal

from typer import Argument, Option

from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Integers, LabelsAre, OwnId, Quote
from mep_cli.rules.rows import Norm

DtypeName = Literal["float16", "bfloat16", "float32", "float64"]
MoveName = Literal["both", "positives", "negatives"]


def _source(help_: str) -> Any:
    return Option(metavar="SRC", help=help_)


FIRST_ARGUMENT = (
    "FILE, FILE:NAME for a column or an array, - for standard input, or a folder or quoted glob of "
    "shards."
)
Scores = Annotated[str, Argument(metavar="SCORES", help=FIRST_ARGUMENT)]

Mask = Annotated[str | None, _source("1 for the positives, 0 for the negatives.")]
Labels = Annotated[
    str | None,
    _source(
        "The positives: positions from 0, names of score columns or, with --ids or --class-ids, "
        "ids. -1 and -100 are no label."
    ),
]
Groups = Annotated[
    str | None,
    _source(
        "An id for each row of a square similarity matrix. Equal ids are positives; the diagonal "
        "is ignored."
    ),
]
ColumnGroups = Annotated[
    str | None, _source("With --groups: an id for each column, of queries by gallery.")
]
QrelsOption = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Graded documents for each query, as TREC or BEIR writes them. A TREC run needs "
        "nothing else; other scores need --by and --ids, or --query-ids and --class-ids.",
    ),
]
MinGrade = Annotated[int, Option(metavar="N", help="With --qrels: the least grade of a positive.")]
QueryIds = Annotated[str | None, _source("With --qrels: the id of each row's query.")]
OwnIdOption = Annotated[
    OwnId | None,
    Option(help="With --qrels: whether a document that has its query's id takes part."),
]
LogProbs = Annotated[
    bool,
    Option(
        "--log-probs",
        help="The scores are log-probabilities, and so are the targets: with the classes that are "
        "left out, each row adds up to 1.",
    ),
]
Axis = Annotated[
    int | None,
    Option(metavar="N", help="The axis of the classes, as 1 in (N, C, H, W). By default the last."),
]
LowerIsBetter = Annotated[
    bool,
    Option(
        "--lower-is-better",
        help="The scores are distances: positives are to be the margin below the negatives.",
    ),
]
Where = Annotated[
    str | None,
    _source(
        "1 where an entry takes part, 0 where it is ignored. With one value a row, as in an "
        "attention mask, it skips whole rows."
    ),
]
By = Annotated[
    str | None, _source("For one candidate a line: consecutive lines with an equal key form a row.")
]
Ids = Annotated[
    str | None,
    _source(
        "The class id of each entry, as of top-k logits. An entry whose id is -1, -100 or null is "
        "ignored."
    ),
]
LabelScores = Annotated[
    str | None,
    _source(
        "With --ids: the labels' own scores. A label that is absent takes the place of the lowest "
        "negative."
    ),
]
RowMargins = Annotated[str | None, _source("Instead of --margin: a margin for each row.")]
Dot = Annotated[
    str | None,
    _source(
        "The scores are embeddings, to be multiplied with this matrix of (classes, width), or with "
        "a head that fit wrote."
    ),
]
Bias = Annotated[
    str | None,
    _source("With --dot: a number to add for each class. By default the bias beside the weight."),
]
NoBias = Annotated[bool, Option("--no-bias", help="Leave out the bias that is beside the weight.")]
Scale = Annotated[
    float | None,
    Option(metavar="X", help="Multiply the scores of the embeddings, as some models do."),
]
Cosine = Annotated[str | None, _source("As --dot, after each vector is scaled to length 1.")]
ClassIds = Annotated[
    str | None,
    _source("An id for each class, as of a corpus. Labels and sparse targets then hold these ids."),
]

PositiveColumns = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="The same positives in every row: positions from 0, as in 0,1, or names of score "
        "columns.",
    ),
]
Top = Annotated[
    int | None,
    Option(metavar="K", min=1, help="The positives are each row's own K highest entries."),
]
Shift = Annotated[
    int | None,
    Option(
        metavar="N",
        min=0,
        max=2**31,
        help="Each position of a sequence gets the label that is N later, as for next tokens.",
    ),
]
LabelsAreOption = Annotated[
    LabelsAre | None,
    Option(
        help="Whether labels count positions from 0, name classes just as they are written, or "
        "are lists such as a,b."
    ),
]
IgnoreLabel = Annotated[
    list[str] | None,
    Option(
        metavar="LABEL",
        help="A label or a group that means none, as -1 and -100 do: a number or a word. If it is "
        "below 0, so does such an id. May be repeated.",
    ),
]

Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header",
        help="Whether a first line of numbers in a text is its header.",
        show_default=False,
    ),
]
Footer = Annotated[
    int | None,
    Option(metavar="N", min=0, help="Leave out the last N lines of a text, such as totals."),
]
Delimiter = Annotated[
    str | None,
    Option(
        metavar="SIGN",
        help="What separates the cells of a text: tab, comma, semicolon, bar, space or one "
        "character. By default it is found.",
    ),
]
QuoteOption = Annotated[
    Quote | None,
    Option(help='Whether " encloses cells of a text (double) or is part of them (none).'),
]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="That of text which is not UTF-8, as in windows-1252 or gbk."),
]
NoEndMarker = Annotated[
    bool, Option("--no-end-marker", help="Take an Arrow stream without its end marker as whole.")
]
IntegersOption = Annotated[
    Integers | None,
    Option(
        help="What scores or vectors of 8 or 16 bits stand for: themselves, the bits of half "
        "floats, or eight signs a byte."
    ),
]
PairByPosition = Annotated[
    bool,
    Option(
        "--pair-by-position",
        help="Pair the lines, columns and shards of two inputs in their order, even where their "
        "ids or names differ.",
    ),
]

NormOption = Annotated[Norm, Option("--norm", help="The distance to minimise.")]
OnInvalid = Annotated[
    Literal["error", "keep"],
    Option(help="For a row with a NaN or no finite answer: fail, or let it pass unchanged."),
]
Sparse = Annotated[
    int | None,
    Option(
        metavar="K",
        min=2,
        max=2**27,
        help="The targets are K entries a row, with their ids: the positives, and then the highest "
        "negatives.",
    ),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, gpu or tpu, or as in gpu:1.")]
KERNELS = "native is compiled, for CPUs and NVIDIA GPUs; portable runs on any device."
Kernel = Annotated[Literal["auto", "native", "portable"], Option(help=KERNELS)]
Json = Annotated[bool, Option("--json", help="Print the summary or report as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="No progress, summary or notes.")]


def typed(command: Callable[..., int], values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that differ from their defaults."""
    _, *options = signature(command).parameters.values()
    return {each.name: values[each.name] for each in options if values[each.name] != each.default}


def refuse_unless(allowed: bool, why: str, **given: object) -> None:
    """No flag is accepted and then ignored."""
    for name, value in given.items():
        if not allowed and value is not None and value is not False:
            raise MepError(f"--{name.replace('_', '-')} {why}")
