"""The options that several commands share."""

from typing import Annotated, Literal

import typer

from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm

DtypeName = Literal["float16", "bfloat16", "float32", "float64"]

Scores = Annotated[
    str,
    typer.Argument(
        metavar="SCORES",
        help="FILE, FILE:NAME for a column or an array, - for standard input, or a folder or "
        "quoted glob of shards.",
    ),
]
Mask = Annotated[
    str | None,
    typer.Option(
        metavar="SRC",
        help="1 for the positives, 0 for the negatives. A SRC is written like SCORES; :NAME is in "
        "the same file.",
    ),
]
Labels = Annotated[
    str | None,
    typer.Option(
        metavar="SRC", help="Class ids of the positives, from 0. An id below 0 is no label."
    ),
]
Groups = Annotated[
    str | None,
    typer.Option(
        metavar="SRC",
        help="An id for each row of a square similarity matrix. Equal ids are positives; the "
        "diagonal is ignored.",
    ),
]
ColumnGroups = Annotated[
    str | None,
    typer.Option(
        metavar="SRC", help="With --groups: an id for each column, of queries by gallery."
    ),
]
Where = Annotated[
    str | None,
    typer.Option(metavar="SRC", help="1 where an entry takes part, 0 where it is ignored."),
]
Margin = Annotated[
    float, typer.Option(metavar="M", help="How far every positive must lead every negative.")
]
NormOption = Annotated[Norm, typer.Option("--norm", help="The distance to minimise.")]
OnInvalid = Annotated[
    Literal["error", "keep"],
    typer.Option(help="For a row with a NaN or no finite answer: fail, or let it pass unchanged."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, gpu or tpu, or as in gpu:1.")]
Kernel = Annotated[
    Literal["auto", "native", "portable"],
    typer.Option(help="native is C++ for CPUs; portable runs on any device."),
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether a first line of numbers in a text is its header.",
        show_default=False,
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print the summary or report as one JSON object.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="No progress, summary or notes.")]


def refuse_unless(allowed: bool, why: str, **given: object) -> None:
    """No flag is accepted and then ignored."""
    for name, value in given.items():
        if not allowed and value is not None and value is not False:
            raise MepError(f"--{name.replace('_', '-')} {why}")


def check_margin(margin: float, dtype: str | None = None) -> None:
    from mep_cli.rules.dtypes import FLOATS, working_dtype
    from mep_cli.rules.margins import enforced_margin

    enforced_margin(margin, working_dtype(FLOATS[dtype or "float64"]))
